"""What an NVIDIA GPU says about its own fitness: memory errors, slowdowns and recovery."""

from typing import Any, NamedTuple

from nodetally_probes.native import named_bits
from nodetally_probes.nvidia.gpu import Gpu
from nodetally_probes.report import Condition, Finding

RECOVERY_ACTION = 230
_CORRECTED, _UNCORRECTED, _VOLATILE = 0, 1, 0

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
# The queries behind the findings that must outlast a failed query.
_SOURCES = {
    "GetFieldValues": (Finding.RESET_REQUIRED, Finding.REBOOT_REQUIRED),
    "GetRemappedRows": (Finding.REMAP_FAILED, Finding.REMAP_PENDING),
    "GetGpuFabricInfo": (Finding.FABRIC_NOT_READY, Finding.FABRIC_DEGRADED),
}


class Health(NamedTuple):
    """The conditions, and the readings that they rest on."""

    conditions: list[Condition]
    readings: dict[str, Any]
    throttle_reasons: tuple[str, ...] | None


def read(gpu: Gpu, recovery_action: int | None) -> Health:
    """Ask a GPU how it is."""
    throttle = named_bits(
        gpu.first(("GetCurrentClocksEventReasons",), ("GetCurrentClocksThrottleReasons",)),
        _THROTTLE_BITS,
    )
    slowdowns = dict.fromkeys(_SLOWDOWNS[name] for name in throttle or () if name in _SLOWDOWNS)
    conditions = list(map(Condition, slowdowns))
    if recovery_action in _RECOVERY_ACTIONS:
        conditions.append(_RECOVERY_ACTIONS[recovery_action])

    corrected, uncorrected, pending, failed = gpu.get("GetRemappedRows") or (None,) * 4
    if failed == 1:
        conditions.append(Condition(Finding.REMAP_FAILED))
    # Before Ampere, pages are retired instead.
    if (gpu.get("GetRetiredPagesPendingStatus") if pending is None else pending) == 1:
        conditions.append(Condition(Finding.REMAP_PENDING))

    readings = {
        "ecc_corrected_errors": gpu.get("GetTotalEccErrors", _CORRECTED, _VOLATILE),
        "ecc_uncorrected_errors": gpu.get("GetTotalEccErrors", _UNCORRECTED, _VOLATILE),
        "remapped_corrected_rows": corrected,
        "remapped_uncorrected_rows": uncorrected,
    }
    return Health(conditions, readings, throttle)


def unchecked(gpu: Gpu) -> tuple[Finding, ...]:
    """The findings whose queries have failed in this poll."""
    if not gpu.errors:
        return ()
    return tuple(f for query, findings in _SOURCES.items() if gpu.failed(query) for f in findings)
