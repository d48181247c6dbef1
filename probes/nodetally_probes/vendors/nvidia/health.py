"""What an NVIDIA GPU says about its own fitness: memory errors, slowdowns and recovery."""

import ctypes
from ctypes import c_uint, c_ulonglong
from typing import Any

from nodetally_probes.api import Finding
from nodetally_probes.linux.native import named_bits
from nodetally_probes.vendors.nvidia.checks import Inspection, found
from nodetally_probes.vendors.nvidia.gpu import Gpu
from nodetally_probes.vendors.nvidia.recovery import RECOVERY_ACTIONS, RECOVERY_FINDINGS
from nodetally_probes.vendors.nvidia.rotation import FIXED, SLOW

RECOVERY_ACTION = 230
ECC_TOTALS = (3, 4)
# Corrected, uncorrected, pending and failed, as `GetRemappedRows` gives them.
REMAPPED_ROWS = (142, 143, 144, 145)
_CORRECTED, _UNCORRECTED = 0, 1
_VOLATILE, _AGGREGATE = 0, 1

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
# A structure's version is its size, with the version's number in the top byte.
_VERSION_1 = 1 << 24


class _SramStatus(ctypes.Structure):
    _fields_ = (("version", c_uint), ("counts", c_ulonglong * 11), ("exceeded", c_uint))


def throttle_reasons(gpu: Gpu) -> tuple[str, ...] | None:
    """Why the clocks are lowered."""
    mask = gpu.first(("GetCurrentClocksEventReasons",), ("GetCurrentClocksThrottleReasons",))
    return named_bits(mask, _THROTTLE_BITS)


def read(gpu: Gpu, throttle: tuple[str, ...] | None) -> tuple[list[Inspection], dict[str, Any]]:
    """The checks, and the readings that they rest on."""
    corrected, uncorrected, pending, failed = _remapped_rows(gpu)
    if pending is None and not gpu.has_failed("GetRemappedRows"):
        pending = gpu.get("GetRetiredPagesPendingStatus")  # Before Ampere, pages are retired.
    checks = [
        *_slowdowns(throttle),
        _recovery(gpu.fields(RECOVERY_ACTION).get(RECOVERY_ACTION)),
        found(Finding.REMAP_FAILED, _is_set(failed)),
        found(Finding.REMAP_PENDING, _is_set(pending)),
        found(Finding.SRAM_WORN, gpu.periodic(SLOW, _sram_is_worn, again=bool)),
        found(Finding.MEMORY_UNREPAIRABLE, gpu.periodic(SLOW, _is_unrepairable, again=bool)),
        found(Finding.REPAIR_PENDING, gpu.periodic(SLOW, _repair_is_pending, again=bool)),
    ]
    errors = [
        gpu.field(id, "GetTotalEccErrors", kind, _VOLATILE)
        for id, kind in zip(ECC_TOTALS, (_CORRECTED, _UNCORRECTED), strict=True)
    ]
    # The lifetime counts rise only when the counts since the driver was loaded do.
    lifetime, mode = gpu.periodic(FIXED, _ecc_record, basis=errors)
    readings = {
        "ecc_lifetime_corrected_errors": lifetime[0],
        "ecc_lifetime_uncorrected_errors": lifetime[1],
        "ecc_mode": mode,
        "ecc_corrected_errors": errors[0],
        "ecc_uncorrected_errors": errors[1],
        "remapped_corrected_rows": corrected,
        "remapped_uncorrected_rows": uncorrected,
    }
    return checks, readings


def _ecc_record(gpu: Gpu) -> tuple[list[int | None], int | None]:
    """What a vendor's ticket asks for: the counts that the card itself keeps, and the mode."""
    counts = [gpu.get("GetTotalEccErrors", kind, _AGGREGATE) for kind in (_CORRECTED, _UNCORRECTED)]
    current, _ = gpu.get("GetEccMode") or (None, None)
    return counts, current


def _remapped_rows(gpu: Gpu) -> tuple[Any, ...]:
    if len(fields := gpu.fields(*REMAPPED_ROWS)) == len(REMAPPED_ROWS):
        return tuple(fields.values())
    return gpu.get("GetRemappedRows") or (None,) * len(REMAPPED_ROWS)


def _is_set(flag: int | None) -> bool | None:
    """Libraries answer all-ones for "no value"."""
    return flag == 1 if flag in (0, 1) else None


def _slowdowns(reasons: tuple[str, ...] | None) -> list[Inspection]:
    def any_of(*names: str) -> bool | None:
        return None if reasons is None else any(name in reasons for name in names)

    # The hardware's general bit comes with its thermal and brake bits, which say more.
    unexplained = any_of("hardware_slowdown") and not any_of("hardware_thermal", "power_brake")
    return [
        found(Finding.THERMAL_SLOWDOWN, any_of("software_thermal", "hardware_thermal")),
        found(Finding.POWER_BRAKE, any_of("power_brake")),
        found(Finding.HARDWARE_SLOWDOWN, unexplained),
    ]


def _recovery(action: int | None) -> Inspection:
    if action is None:
        return Inspection(RECOVERY_FINDINGS, None)
    conditions = [RECOVERY_ACTIONS[action]] if action in RECOVERY_ACTIONS else []
    return Inspection(RECOVERY_FINDINGS, conditions)


def _sram_is_worn(gpu: Gpu) -> bool | None:
    status = _SramStatus(_VERSION_1 | ctypes.sizeof(_SramStatus))
    answered = gpu.get("GetSramEccErrorStatus", ctypes.byref(status)) is not None
    return _is_set(status.exceeded) if answered else None


def _is_unrepairable(gpu: Gpu) -> bool | None:
    # NVIDIA's header has the flag alone in this structure, and its binding has a version first.
    # With the version put in, a 1 in either place is the flag under either layout.
    words = (c_uint * 2)(_VERSION_1 | 8, 0)
    return 1 in words[:] if gpu.call_directly("GetUnrepairableMemoryFlag_v1", words) else None


def _repair_is_pending(gpu: Gpu) -> bool | None:
    flags = gpu.get("GetRepairStatus")
    return None if flags is None else 1 in flags
