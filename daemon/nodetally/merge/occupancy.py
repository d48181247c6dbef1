"""Whether a device is clean for the next job."""

from collections.abc import Mapping

from nodetally.api import Occupancy
from nodetally.rules.faults import LEFTOVER_BYTES, LEFTOVER_SHARE
from nodetally_probes.api import DeviceReport, Finding


def occupancy_of(card: DeviceReport) -> dict[str | None, Occupancy | None]:
    """The occupancy of each partition by name, or of the whole card under the key None.

    A value of None means that the occupancy is unknown.
    """
    if card.partitions is None:
        return {None: _judge(card, card.in_use, card)}
    parts = card.parts()
    # Compute instances share their GPU instance's memory, so each reports the others' use too.
    busy = {(part.kind, part.number) for part, report in parts.items() if report.in_use}
    return {
        part.name: Occupancy.IDLE
        if report.in_use is False and (part.kind, part.number) in busy
        else _judge(report, False if card.in_use is False else report.in_use, card)
        for part, report in parts.items()
    }


def holds_much(readings: Mapping[str, float]) -> bool | None:
    """Whether more memory is in use than an idle device shows."""
    used, total = readings.get("memory_used_bytes"), readings.get("memory_total_bytes")
    if used is None or total is None:
        return None
    return used > LEFTOVER_BYTES and used > LEFTOVER_SHARE * total


def _judge(report: DeviceReport, in_use: bool | None, card: DeviceReport) -> Occupancy | None:
    if in_use is not False:
        return Occupancy.IN_USE if in_use else None
    much = holds_much(report.readings)
    if much is None or (much and Finding.LEFTOVER_MEMORY in card.unchecked):
        return None
    return Occupancy.LEFTOVER if much else Occupancy.IDLE
