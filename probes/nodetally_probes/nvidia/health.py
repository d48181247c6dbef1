"""What an NVIDIA GPU says about its own fitness: memory, slowdowns, links and fabric."""

import ctypes
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import pynvml

from nodetally_probes.native import named_bits
from nodetally_probes.nvidia.gpu import Gpu
from nodetally_probes.report import Condition, DeviceReport, Finding, Identity

_LINK_COUNT, _RECOVERY_ACTION = 91, 230
FIELDS = (_LINK_COUNT, _RECOVERY_ACTION)

_MAX_LINKS = 36
_CORRECTED, _UNCORRECTED, _VOLATILE = 0, 1, 0
_FABRIC_PENDING = {1: "registration has not started", 2: "registration is in progress"}
_FABRIC_COMPLETED = 3
_THROTTLE_BITS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "hardware_slowdown",
    0x10: "sync_boost",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
    0x100: "display_clocks",
}
_SLOWDOWNS = {
    "software_thermal": Finding.THERMAL_SLOWDOWN,
    "hardware_thermal": Finding.THERMAL_SLOWDOWN,
    "power_brake": Finding.POWER_BRAKE,
}
_RECOVERY_ACTIONS = {
    1: Condition(Finding.RESET_REQUIRED, "recovery action: reset"),
    2: Condition(Finding.REBOOT_REQUIRED, "recovery action: reboot the node"),
    3: Condition(Finding.RECOVERY_ADVISED, "drain peer-to-peer traffic"),
    4: Condition(Finding.RESET_REQUIRED, "recovery action: drain and reset"),
    5: Condition(Finding.RECOVERY_ADVISED, "recover the IMEX domain"),
    6: Condition(Finding.RESET_REQUIRED, "recovery action: bus reset"),
    7: Condition(Finding.REBOOT_REQUIRED, "recovery action: reboot the system"),
}
# The queries behind the findings that take a device out.
_SOURCES = {
    "GetFieldValues": (Finding.RESET_REQUIRED, Finding.REBOOT_REQUIRED),
    "GetRemappedRows": (Finding.REMAP_FAILED, Finding.REMAP_PENDING),
    "GetGpuFabricInfo": (Finding.FABRIC_NOT_READY,),
}


def read(gpu: Gpu, identity: Identity, fields: dict[int, Any], split: bool) -> DeviceReport:
    """A report that holds the conditions, and the readings that they rest on."""
    throttle = named_bits(
        gpu.first(("GetCurrentClocksEventReasons",), ("GetCurrentClocksThrottleReasons",)),
        _THROTTLE_BITS,
    )
    conditions = [Condition(_SLOWDOWNS[name]) for name in throttle or () if name in _SLOWDOWNS]
    if action := _RECOVERY_ACTIONS.get(fields.get(_RECOVERY_ACTION, 0)):
        conditions.append(action)

    corrected, uncorrected, pending, failed = gpu.get("GetRemappedRows") or (None,) * 4
    if failed == 1:
        conditions.append(Condition(Finding.REMAP_FAILED))
    # Before Ampere, pages are retired instead.
    if (gpu.get("GetRetiredPagesPendingStatus") if pending is None else pending) == 1:
        conditions.append(Condition(Finding.REMAP_PENDING))

    fabric = _fabric(gpu)
    conditions += _fabric_conditions(fabric)
    registered = fabric is not None and fabric.state & 0xFF == _FABRIC_COMPLETED
    # MIG turns NVLink off.
    links = [] if split else _link_states(gpu, fields.get(_LINK_COUNT, _MAX_LINKS))
    down = [str(link) for link, up in enumerate(links) if not up]
    # No link up is a card without a bridge. Before Ampere, boards left some links unwired too.
    fully_wired = not (identity.compute_capability or "").startswith(("6.", "7."))
    if down and fully_wired and (registered or any(links)):
        conditions.append(Condition(Finding.LINK_DOWN, f"NVLink {', '.join(down)}"))
    peers = {gpu.address("GetNvLinkRemotePciInfo", link) for link, up in enumerate(links) if up}

    return DeviceReport(
        identity,
        readings={
            "ecc_corrected_errors": gpu.get("GetTotalEccErrors", _CORRECTED, _VOLATILE),
            "ecc_uncorrected_errors": gpu.get("GetTotalEccErrors", _UNCORRECTED, _VOLATILE),
            "remapped_corrected_rows": corrected,
            "remapped_uncorrected_rows": uncorrected,
            "links_up": sum(links) if links else None,
        },
        conditions=tuple(dict.fromkeys(conditions)),
        unchecked=tuple(
            finding
            for query, findings in _SOURCES.items()
            if gpu.failed(query)
            for finding in findings
        ),
        throttle_reasons=throttle,
        link_peers=tuple(sorted(filter(None, peers))),
        fabric_clique=(_clique(fabric) if registered and fabric.status == 0 else None),
    )


def _clique(fabric: Any) -> str:
    # By hand, since the uuid module would add its imports to every worker's memory.
    digits = bytes(fabric.clusterUuid).hex()
    return (
        "-".join(digits[a:b] for a, b in pairwise((0, 8, 12, 16, 20, 32))) + f".{fabric.cliqueId}"
    )


def _link_states(gpu: Gpu, count: int) -> list[bool]:
    states = []
    for link in range(min(int(count), _MAX_LINKS)):
        if (state := gpu.get("GetNvLinkState", link)) is None:
            break
        states.append(state == 1)
    return states


def _fabric(gpu: Gpu) -> Any:
    for struct, query in (
        ("c_nvmlGpuFabricInfo_v2_t", "GetGpuFabricInfoV"),
        ("c_nvmlGpuFabricInfo_t", "GetGpuFabricInfo"),
    ):
        if hasattr(pynvml, struct):
            info = getattr(pynvml, struct)()
            if gpu.get(query, ctypes.byref(info)) is not None:
                return info
    return None


def _fabric_conditions(fabric: Any) -> Iterator[Condition]:
    if fabric is None:
        return
    # The header makes `state` one byte; the binding reads the padding after it as well.
    state = fabric.state & 0xFF
    if state in _FABRIC_PENDING:
        yield Condition(Finding.FABRIC_NOT_READY, _FABRIC_PENDING[state])
    elif state == _FABRIC_COMPLETED and fabric.status != 0:
        yield Condition(Finding.FABRIC_NOT_READY, f"registration failed with code {fabric.status}")
