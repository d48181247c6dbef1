"""How an NVIDIA GPU is joined to others: its NVLinks, and the NVSwitch fabric."""

import ctypes
from collections.abc import Iterator
from ctypes import c_uint, c_uint8
from itertools import pairwise
from typing import Any, NamedTuple

from nodetally_probes.nvidia.gpu import Gpu
from nodetally_probes.report import Condition, Finding, Identity

LINK_COUNT = 91
_MAX_LINKS = 36
_PENDING = {1: "registration has not started", 2: "registration is in progress"}
_COMPLETED = 3
# Two-bit fields of the health mask, by their shift. Each is 1 for "yes" and 2 for "no".
_TROUBLES = {
    0: "bandwidth is degraded",
    2: "a route is being recovered",
    4: "a route is unhealthy",
    6: "an access timeout is being recovered",
}
# Declared here, since most releases of the binding make the UUID too long and the state too wide.
_MEMBERS = (("cluster", c_uint8 * 16), ("status", c_uint), ("clique", c_uint), ("state", c_uint8))
_INFO_V2 = 0x02000024


class _Info(ctypes.Structure):
    _fields_ = _MEMBERS
    health_mask = 0


class _InfoV2(ctypes.Structure):
    _fields_ = (("version", c_uint), *_MEMBERS, ("health_mask", c_uint))


class Fabric(NamedTuple):
    """A GPU's place among its peers."""

    conditions: list[Condition]
    links_up: int | None
    peers: tuple[str, ...]
    clique: str | None


def read(gpu: Gpu, identity: Identity, link_count: int | None) -> Fabric:
    """`link_count` is None where the driver does not give it."""
    info = _info(gpu)
    registered = info.state == _COMPLETED
    conditions = list(_conditions(info)) if info.state else []
    if not (states := _link_states(gpu, link_count)):
        return Fabric(conditions, None, (), _clique(info))
    up = [link for link, state in states.items() if state]
    down = [str(link) for link, state in states.items() if not state]
    if down and (registered or (up and _is_fully_wired(identity))):
        conditions.append(Condition(Finding.LINK_DOWN, f"NVLink {', '.join(down)}"))
    peers = {gpu.fixed(Gpu.address, "GetNvLinkRemotePciInfo", link) for link in up}
    return Fabric(conditions, len(up), tuple(sorted(filter(None, peers))), _clique(info))


def _is_fully_wired(identity: Identity) -> bool:
    """Cards that are joined by bridges leave links unused, and so did boards before Ampere."""
    bridged = any(word in (identity.product or "").upper() for word in ("PCIE", "NVL"))
    return not bridged and not (identity.compute_capability or "").startswith(("6.", "7."))


def _link_states(gpu: Gpu, count: int | None) -> dict[int, bool]:
    states = {}
    for link in range(_MAX_LINKS if count is None else min(count, _MAX_LINKS)):
        if (state := gpu.get("GetNvLinkState", link)) is not None:
            states[link] = state == 1
        elif count is None:
            break
    return states


def _info(gpu: Gpu) -> Any:
    """Its state is 0 where there is no fabric."""
    if gpu.get("GetGpuFabricInfoV", ctypes.byref(newer := _InfoV2(_INFO_V2))) is not None:
        return newer
    return older if gpu.get("GetGpuFabricInfo", ctypes.byref(older := _Info())) == 0 else _Info()


def _conditions(info: Any) -> Iterator[Condition]:
    if info.state in _PENDING:
        yield Condition(Finding.FABRIC_NOT_READY, _PENDING[info.state])
    elif info.state == _COMPLETED and info.status:
        yield Condition(Finding.FABRIC_NOT_READY, f"registration failed with code {info.status}")
    troubles = [text for shift, text in _TROUBLES.items() if info.health_mask >> shift & 3 == 1]
    if info.health_mask >> 8 & 0xF > 1:
        troubles.append("it is configured wrongly")
    if troubles:
        yield Condition(Finding.FABRIC_DEGRADED, ", ".join(troubles))


def _clique(info: Any) -> str | None:
    # A fabric that ends at the node has a UUID of zeros, which must not join it to other nodes.
    if info.state != _COMPLETED or info.status or not any(cluster := bytes(info.cluster)):
        return None
    # By hand, since the uuid module would add its imports to every worker's memory.
    groups = (cluster[a:b].hex() for a, b in pairwise((0, 4, 6, 8, 10, 16)))
    return f"{'-'.join(groups)}.{info.clique}"
