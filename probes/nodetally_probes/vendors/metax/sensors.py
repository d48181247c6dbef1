"""A MetaX card's readings and conditions, from the base API, in base units.

The extension API's memory call is not used: the SDK's binding swaps its total and free.
"""

from ctypes import c_uint, c_ulonglong
from typing import Any

from nodetally_probes.api import Condition, Finding, Process
from nodetally_probes.api.pci import parse_address
from nodetally_probes.linux import native, pcie
from nodetally_probes.linux.native import scaled
from nodetally_probes.vendors.metax import base
from nodetally_probes.vendors.metax.base import MetaxCard

# C-class cards answer the first of each pair, N-class cards the second.
_COMPUTE_USAGE, _COMPUTE_CLOCK, _MEMORY_CLOCK = (4, 0), (11, 1), (3, 2)
_COMPUTE_LEVELS = (1, 0)
_HOTSPOT, _HBM = 0, 15
_PORT_UP, _PORT_DOWN = 1, (2, 3)
_TRAINING_FAILED = 4
_THROTTLE_BITS = {
    0x1: "idle",
    0x2: "application_clocks",
    0x4: "power_cap",
    0x8: "chip_thermal",
    0x10: "regulator_thermal",
    0x20: "memory_thermal",
    0x40: "hardware_thermal",
    0x80: "peak_current",
    0x100: "power_brake",
    0x200: "current_swing",
    0x400: "low_utilization",
}
_SLOWDOWNS = (Finding.THERMAL_SLOWDOWN, Finding.POWER_BRAKE)

FINDINGS = (Finding.UNAVAILABLE, Finding.LINK_DOWN, *_SLOWDOWNS)


def memory(info: base.Memory | None) -> dict[str, Any]:
    """A card's or a die's memory."""
    if info is None:
        return {}
    return {
        "memory_total_bytes": info.total * 1024,
        "memory_used_bytes": info.used * 1024,
        "memory_free_bytes": (info.total - info.used) * 1024,
    }


def utilization(card: MetaxCard, query: str, *die: int) -> float | None:
    """A card's or a die's load."""
    answers = (card.number(query, *die, unit) for unit in _COMPUTE_USAGE)
    return scaled(next((answer for answer in answers if answer is not None), None), over=100)


def read(card: MetaxCard) -> dict[str, Any]:
    """Load, heat, power and clocks."""
    rails = card.array("BoardPowerInfo", base.Rail)
    return {
        "utilization_ratio": utilization(card, "DeviceIpUsage"),
        "temperature_celsius": scaled(card.number("TemperatureInfo", _HOTSPOT), over=100),
        "memory_temperature_celsius": scaled(card.number("TemperatureInfo", _HBM), over=100),
        "power_watts": sum(rail.milliwatts for rail in rails) / 1000 if rails else None,
        "power_limit_watts": scaled(card.number("BoardPowerLimit"), over=1000),
        "energy_joules": scaled(card.number("TotalEnergyConsumption", kind=c_ulonglong), over=1000),
        "clock_hertz": _clock(card, _COMPUTE_CLOCK),
        "memory_clock_hertz": _clock(card, _MEMORY_CLOCK),
    }


def _clock(card: MetaxCard, units: tuple[int, int]) -> int | None:
    megahertz = card.array("Clocks", c_uint, units[0]) or card.array("Clocks", c_uint, units[1])
    return megahertz[0] * 10**6 if megahertz else None


def top_clock(card: MetaxCard) -> int | None:
    """The highest of the levels between which the driver moves the compute clock."""
    levels = (
        card.array("DpmIpClockInfo", c_uint, unit, size_last=True) for unit in _COMPUTE_LEVELS
    )
    return max(next(filter(None, levels), [0])) * 10**6 or None


def ecc(card: MetaxCard) -> dict[str, Any]:
    """Memory error counts."""
    if (counts := card.get("TotalEccErrors", base.Ecc)) is None:
        return {}
    return {
        "ecc_corrected_errors": counts.sram_ce + counts.dram_ce,
        "ecc_uncorrected_errors": counts.sram_ue + counts.dram_ue,
    }


def pcie_generation(link: base.PcieInfo | None) -> int | None:
    """The generation that runs at a link's speed."""
    return None if link is None else pcie.GENERATIONS.get(link.gigatransfers)


def throttle_reasons(card: MetaxCard) -> tuple[str, ...] | None:
    """Why the clocks are lowered. The bits are not NVML's."""
    mask = card.number("CurrentClocksThrottleReason", kind=c_ulonglong)
    return native.named_bits(mask, _THROTTLE_BITS)


def unchecked(card: MetaxCard, throttle: tuple[str, ...] | None) -> tuple[Finding, ...]:
    """The findings whose queries have given no answer in this poll."""
    link_unread = card.has_failed("MetaXLinkPortState") or card.has_failed("MetaXLinkState")
    return (
        *([Finding.UNAVAILABLE] if card.has_failed("DeviceState") else []),
        *([Finding.LINK_DOWN] if link_unread else []),
        *(_SLOWDOWNS if throttle is None else []),
    )


def slowdowns(reasons: tuple[str, ...]) -> list[Condition]:
    """The reasons that are faults."""
    conditions = []
    if any(reason.endswith("_thermal") for reason in reasons):
        conditions.append(Condition(Finding.THERMAL_SLOWDOWN))
    if "power_brake" in reasons:
        conditions.append(Condition(Finding.POWER_BRAKE))
    return conditions


def availability(card: MetaxCard) -> list[Condition]:
    """Whether the driver takes work for the card."""
    if card.number("DeviceState") != 0:
        return []
    return [_unavailable(card.get("DeviceUnavailableReason", base.UnavailableReason))]


def die_availability(card: MetaxCard, die: int) -> list[Condition]:
    """Whether the driver takes work for one die."""
    reason = card.get("DieUnavailableReason", base.UnavailableReason, die)
    return [_unavailable(reason)] if reason is not None and reason.code else []


def slice_availability(card: MetaxCard, number: int) -> list[Condition]:
    """Whether the driver takes work for one sGPU slice."""
    return [_unavailable(None)] if card.number("SgpuState", number) == 0 else []


def _unavailable(reason: base.UnavailableReason | None) -> Condition:
    return Condition(Finding.UNAVAILABLE, "" if reason is None else native.text(reason.text) or "")


def links(card: MetaxCard) -> tuple[int | None, list[Condition]]:
    """How many MetaXLink ports are up, and whether any is down."""
    ports = card.array("MetaXLinkPortState", c_uint, size_last=True)
    # MetaX numbers the ports from 1.
    down = ", ".join(str(port) for port, state in enumerate(ports, 1) if state in _PORT_DOWN)
    conditions = [Condition(Finding.LINK_DOWN, f"MetaXLink {down}")] if down else []
    if card.state("MetaXLinkState") == _TRAINING_FAILED:
        conditions = [Condition(Finding.LINK_DOWN, "MetaXLink training has failed")]
    return (ports.count(_PORT_UP) if ports else None), conditions


def processes(card: MetaxCard, address: str | None) -> tuple[Process, ...] | None:
    """The processes on a card. Each record also lists the process's other cards."""
    if (found := card.processes()) is None:
        return None

    def memory(process: base.ProcessInfo) -> int | None:
        shares = process.shares[: process.count]
        here = [s for s in shares if parse_address(native.text(s.address) or "") == address]
        return sum(share.memory_bytes for share in here) if here else None

    return tuple(Process(process.pid, memory(process)) for process in found)
