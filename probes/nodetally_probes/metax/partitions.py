"""The dies and sGPU slices of a MetaX card, which the extension API counts as devices."""

from typing import Any

from nodetally_probes import native
from nodetally_probes.metax import base, sensors
from nodetally_probes.metax.base import Card
from nodetally_probes.report import DeviceReport, Identity

_MAX_DIES, _MAX_SLICES = 8, 16


def read(card: Card) -> list[DeviceReport] | None:
    """The card's parts in the extension API's order; None if it is one device."""
    dies = min(card.number("DeviceDieCount") or 1, _MAX_DIES)
    if card.number("SgpuToggle") == 1:
        # Slices take the place of the first die.
        slices = filter(None, (_slice(card, number) for number in range(_MAX_SLICES)))
        return [*slices, *(_die(card, die) for die in range(1, dies))]
    return [_die(card, die) for die in range(dies)] if dies > 1 else None


def _die(card: Card, die: int) -> DeviceReport:
    # A die has no profile: it is the unit that Ray counts under the card's own type.
    readings = sensors.memory(card.get("DieMemoryInfo", base.Memory, die))
    readings["utilization_ratio"] = sensors.utilization(card, "DieIpUsage", die)
    hundredths = card.number("DieTemperatureInfo", die, 0)
    readings["temperature_celsius"] = native.scaled(hundredths, over=100)
    conditions = tuple(sensors.die_availability(card, die))
    return DeviceReport(Identity(suffix=f"die{die}"), readings, conditions)


def _slice(card: Card, number: int) -> DeviceReport | None:
    if (info := card.get("SgpuInfo", base.Slice, number)) is None:
        return None
    readings: dict[str, Any] = {
        "utilization_ratio": native.scaled(card.number("SgpuUsage", number), over=10_000)
    }
    profile = f"sGPU-{info.compute_quota}c"
    if (memory := card.get("SgpuMemory", base.SliceMemory, number)) is not None:
        profile += f".{round(memory.total / 2**30, 1):g}gb"
        readings |= {
            "memory_total_bytes": memory.total,
            "memory_used_bytes": memory.used,
            "memory_free_bytes": memory.free,
        }
    identity = Identity(uuid=native.text(info.uuid), suffix=f"sgpu{number}", profile=profile)
    return DeviceReport(identity, readings)
