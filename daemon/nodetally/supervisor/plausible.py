"""Dropping readings that cannot be true."""

from dataclasses import replace

from nodetally_probes.readings import READINGS
from nodetally_probes.report import DeviceReport

_RANGES = {reading.name: (reading.low, reading.high) for reading in READINGS}
_PARTS_OF_MEMORY = ("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes")


def plausible(report: DeviceReport) -> DeviceReport:
    """The report with only possible readings, and the rest added to its unreadable fields."""
    given = {name: value for name, value in report.readings.items() if value is not None}
    kept = {
        name: value
        for name, value in given.items()
        if name in _RANGES
        and type(value) in (int, float)
        and _RANGES[name][0] <= value <= _RANGES[name][1]
    }
    if "memory_total_bytes" in given:
        total = kept.get("memory_total_bytes", -1)
        impossible = {name for name in _PARTS_OF_MEMORY if given.get(name) and name not in kept}
        impossible |= {name for name in _PARTS_OF_MEMORY if kept.get(name, -1) > total}
        if "memory_used_bytes" in impossible:
            # Free memory is often worked out from it.
            impossible.add("memory_free_bytes")
        kept = {name: value for name, value in kept.items() if name not in impossible}
    partitions = report.partitions and tuple(map(plausible, report.partitions))
    dropped = len(given) - len(kept) + sum(part.unreadable_fields for part in partitions or ())
    return replace(
        report,
        readings=kept,
        partitions=partitions,
        unreadable_fields=report.unreadable_fields + dropped,
    )
