"""The dies and sGPU slices of a MetaX card, which the extension API counts as devices."""

from ctypes import c_int
from typing import Any

from nodetally_probes.api import DeviceError, DeviceReport, Finding, Identity, Partition
from nodetally_probes.linux import native
from nodetally_probes.vendors.metax import base, sensors
from nodetally_probes.vendors.metax.base import MetaxCard

_MAX_DIES, _MAX_SLICES = 8, 16


class Layout:
    """How one card is split. A query that fails leaves its last answer standing."""

    def __init__(self, surely_whole: bool) -> None:
        """`surely_whole` says that the library counts no more devices than cards."""
        self._answers: dict[tuple[object, ...], Any] = {}
        if surely_whole:
            self._answers = {("DeviceDieCount",): None, ("SgpuToggle",): None}

    def read(self, card: MetaxCard) -> list[DeviceReport] | None:
        """The card's parts in the extension API's order; None if it is one device."""
        count = self._ask(card, "DeviceDieCount", c_int)
        dies = 1 if count is None else min(count.value, _MAX_DIES)
        toggle = self._ask(card, "SgpuToggle", c_int)
        if toggle is not None and toggle.value == 1:
            # Slices take the place of the first die.
            slices = filter(None, (self._slice(card, number) for number in range(_MAX_SLICES)))
            return [*slices, *(_die(card, die) for die in range(1, dies))]
        return [_die(card, die) for die in range(dies)] if dies > 1 else None

    def _ask(self, card: MetaxCard, query: str, result: type[Any], *arguments: int) -> Any:
        answer, key = card.get(query, result, *arguments), (query, *arguments)
        if not card.has_failed(query, *arguments):
            self._answers[key] = answer
        elif key not in self._answers:
            # A guess could offer a split card whole, or one slice under another's index.
            finding = Finding.READ_FAILED
            if f"mxSmlGet{query}" in card.denied:
                finding = Finding.ACCESS_DENIED
            raise DeviceError(finding, f"mxSmlGet{query} does not say how it is split")
        return self._answers[key]

    def _slice(self, card: MetaxCard, number: int) -> DeviceReport | None:
        if (info := self._ask(card, "SgpuInfo", base.Slice, number)) is None:
            return None
        readings: dict[str, Any] = {
            "utilization_ratio": native.scaled(card.number("SgpuUsage", number), over=10_000)
        }
        profile = f"sGPU-{info.compute_quota}c"
        if (memory := self._ask(card, "SgpuMemory", base.SliceMemory, number)) is not None:
            profile += f".{round(memory.total / 2**30, 1):g}gb"
            readings["memory_total_bytes"] = memory.total
            if not card.has_failed("SgpuMemory", number):
                readings |= {"memory_used_bytes": memory.used, "memory_free_bytes": memory.free}
        return DeviceReport(
            Identity(
                uuid=native.text(info.uuid), partition=Partition("sgpu", number, None, profile)
            ),
            readings,
            tuple(sensors.slice_availability(card, number)),
            unchecked=_unchecked(card, "SgpuState", number),
        )


def _die(card: MetaxCard, die: int) -> DeviceReport:
    # A die has no profile: it is the unit that Ray counts under the card's own type.
    readings = sensors.memory(card.get("DieMemoryInfo", base.Memory, die))
    readings["utilization_ratio"] = sensors.utilization(card, "DieIpUsage", die)
    hundredths = card.number("DieTemperatureInfo", die, 0)
    readings["temperature_celsius"] = native.scaled(hundredths, over=100)
    return DeviceReport(
        Identity(partition=Partition("die", die)),
        readings,
        tuple(sensors.die_availability(card, die)),
        unchecked=_unchecked(card, "DieUnavailableReason", die),
    )


def _unchecked(card: MetaxCard, query: str, part: int) -> tuple[Finding, ...]:
    return (Finding.UNAVAILABLE,) if card.has_failed(query, part) else ()
