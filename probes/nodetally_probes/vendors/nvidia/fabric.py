"""How an NVIDIA GPU is joined to others: its NVLinks, and the NVSwitch fabric."""

import ctypes
import math
import time
from collections.abc import Iterator
from ctypes import c_uint, c_uint8
from itertools import pairwise
from typing import Any, NamedTuple

from nodetally_probes.api import Condition, Finding, Identity
from nodetally_probes.vendors.nvidia.checks import Inspection
from nodetally_probes.vendors.nvidia.gpu import Code, Gpu
from nodetally_probes.vendors.nvidia.rotation import EACH_MINUTE, FIXED, SLOW

LINK_COUNT, LINK_STATE = 91, 165
# KiB sent and received. This scope sums all links.
TRAFFIC = ((138, 0xFFFFFFFF), (139, 0xFFFFFFFF))
# A100s and their successors have at least this many links; workstation cards have four.
_BASEBOARD_LINKS = 12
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
# These fields are declared here, since most releases of the binding make the UUID
# too long and the state too wide.
_MEMBERS = (("cluster", c_uint8 * 16), ("status", c_uint), ("clique", c_uint), ("state", c_uint8))
_INFO_V2 = 0x02000024


class _Info(ctypes.Structure):
    _fields_ = _MEMBERS
    health_mask = 0


class _InfoV2(ctypes.Structure):
    _fields_ = (("version", c_uint), *_MEMBERS, ("health_mask", c_uint))


class Fabric(NamedTuple):
    """A GPU's place among its peers."""

    checks: list[Inspection]
    clique: str | None
    links_up: int | None = None
    idle_links: tuple[int, ...] | None = None
    peers: tuple[str, ...] = ()
    may_differ: bool = False


class Traffic:
    """One GPU's last count of the data on its links."""

    def __init__(self) -> None:
        self._at, self._kibibytes = 0.0, math.inf

    def rate(self, gpu: Gpu) -> int | None:
        """Bytes a second since the last call; None at first, and after the count was reset."""
        if len(fields := gpu.fields(*TRAFFIC)) < len(TRAFFIC):
            return None
        then, before = self._at, self._kibibytes
        self._at, self._kibibytes = time.monotonic(), sum(fields.values())
        moved = self._kibibytes - before
        return round(1024 * moved / (self._at - then)) if moved >= 0 else None


def read(gpu: Gpu, identity: Identity, is_whole: bool, xids: int | None) -> Fabric:
    """MIG turns NVLink off. `xids` counts the host's Xids, and is None if they are not heard."""
    link_count = gpu.fields(LINK_COUNT).get(LINK_COUNT) if is_whole else 0
    info = gpu.periodic(SLOW, _info, again=lambda info: bool(info and info.state))
    conditions = None if info is None else list(_conditions(info, is_whole))
    check = Inspection((Finding.FABRIC_NOT_READY, Finding.FABRIC_DEGRADED), conditions)
    clique = None if info is None else _clique(info)
    if not (states := _link_states(gpu, identity, link_count, xids)):
        return Fabric([check, Inspection((Finding.LINK_DOWN,), None)], clique)
    up = [link for link, state in states.items() if state]
    idle = tuple(link for link, state in states.items() if not state)
    wired = (info is not None and info.state == _COMPLETED) or _is_fully_wired(identity, states)
    peers = {gpu.periodic(FIXED, Gpu.address, "GetNvLinkRemotePciInfo", link) for link in up}
    known_peers = tuple(sorted(filter(None, peers)))
    # Before Ampere, a guest with half of a board has the links to the other half down.
    is_old = _generation(identity) in (6, 7)
    return Fabric([check], clique, len(up), idle if wired else None, known_peers, is_old)


def _generation(identity: Identity) -> int:
    """The major compute capability: 8 is Ampere, and 9 is Hopper."""
    return int((identity.compute_capability or "0").partition(".")[0])


def _is_fully_wired(identity: Identity, states: dict[int, bool]) -> bool:
    """Cards that are joined by bridges leave links unused."""
    name = (identity.product or "").upper()
    if "PCIE" in name or "NVL" in name or (_generation(identity) in (6, 7) and "SXM" not in name):
        return False
    # A workstation card has one bridge, which takes all of its links or is not fitted.
    return "SXM" in name or len(states) >= _BASEBOARD_LINKS or any(states.values())


def _link_states(
    gpu: Gpu, identity: Identity, count: int | None, xids: int | None
) -> dict[int, bool]:
    """Whether each link is up. Empty if any link gave no answer, or the count would look low."""
    if count and _generation(identity) >= 9:
        # One call for all links. A link that is asleep has a state of its own, and is up.
        ids = [(LINK_STATE, link) for link in range(min(count, _MAX_LINKS))]
        if (fields := gpu.fields(*ids)) and all(id in fields or gpu.lacks(id) for id in ids):
            return {link: state != 0 for (_, link), state in fields.items()}

    def is_worth_watching(states: dict[int, bool]) -> bool:
        has_lost_one = not all(states.values()) and _is_fully_wired(identity, states)
        return has_lost_one or (bool(states) and xids is None)

    # Here each link takes a call, so they are asked rarely, and again after any Xid. A link that
    # fails raises an Xid on either of its GPUs.
    return gpu.periodic(EACH_MINUTE, _ask_each_link, count, again=is_worth_watching, basis=xids)


def _ask_each_link(gpu: Gpu, count: int | None) -> dict[int, bool]:
    states = {}
    for link in range(_MAX_LINKS if count is None else min(count, _MAX_LINKS)):
        if (state := gpu.get("GetNvLinkState", link)) is not None:
            states[link] = state == 1
        elif count is None or gpu.has_failed("GetNvLinkState"):
            break
    if gpu.has_failed("GetNvLinkState"):
        return {}
    # A card that counts links, and can report on none of them, has none that is up.
    return states or dict.fromkeys(range(min(count or 0, _MAX_LINKS)), False)


def _info(gpu: Gpu) -> Any:
    """The GPU's fabric info; None if it cannot be had. Its state is 0 where there is no fabric."""
    if gpu.get("GetGpuFabricInfoV", ctypes.byref(newer := _InfoV2(_INFO_V2))) is not None:
        return newer
    if gpu.has_failed("GetGpuFabricInfoV"):
        return None  # The older call has no health mask, so its answer would clear a fault.
    return older if gpu.get("GetGpuFabricInfo", ctypes.byref(older := _Info())) == 0 else None


def _conditions(info: Any, is_whole: bool) -> Iterator[Condition]:
    if not info.state:
        return
    troubles = [text for shift, text in _TROUBLES.items() if info.health_mask >> shift & 3 == 1]
    # A split card, whose registration MIG suspends, and a card that the driver has left out of the
    # fabric are only degraded, because CUDA is not known to fail on them.
    if info.state in _PENDING and not is_whole:
        troubles.append(f"{_PENDING[info.state]} under MIG")
    elif info.state in _PENDING:
        yield Condition(Finding.FABRIC_NOT_READY, _PENDING[info.state])
    elif info.state == _COMPLETED and info.status == Code.NOT_SUPPORTED:
        troubles.append("the driver has not registered the GPU with it")
    elif info.state == _COMPLETED and info.status:
        yield Condition(Finding.FABRIC_NOT_READY, f"registration failed with code {info.status}")
    if info.health_mask >> 8 & 0xF > 1:
        troubles.append("it is configured wrongly")
    if troubles:
        yield Condition(Finding.FABRIC_DEGRADED, ", ".join(troubles))


def _clique(info: Any) -> str | None:
    # A fabric that ends at the node has a UUID of zeros, which must not join it to other nodes.
    if info.state != _COMPLETED or info.status or not any(cluster := bytes(info.cluster)):
        return None
    # The UUID is formatted by hand, since the uuid module would add to every worker's memory.
    groups = (cluster[a:b].hex() for a, b in pairwise((0, 4, 6, 8, 10, 16)))
    return f"{'-'.join(groups)}.{info.clique}"
