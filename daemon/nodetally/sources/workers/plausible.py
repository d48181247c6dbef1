"""Dropping readings that cannot be true."""

from dataclasses import replace

from nodetally_probes.api import READINGS, DeviceReport

_RANGES = {reading.name: (reading.low, reading.high) for reading in READINGS}
_NO_RANGE = (1, 0)
_PARTS_OF_MEMORY = ("memory_used_bytes", "memory_free_bytes", "memory_reserved_bytes")


def plausible(report: DeviceReport) -> DeviceReport:
    """The report with only possible readings, and the rest added to its unreadable fields."""
    kept, dropped = {}, set()
    for name, value in report.readings.items():
        if value is not None:
            low, high = _RANGES.get(name, _NO_RANGE)
            if type(value) in (int, float) and low <= value <= high:
                kept[name] = value
            else:
                dropped.add(name)
    if report.readings.get("memory_total_bytes") is not None:
        total = kept.get("memory_total_bytes", -1)
        dropped.update(name for name in _PARTS_OF_MEMORY if kept.get(name, -1) > total)
        if "memory_used_bytes" in dropped and "memory_free_bytes" in kept:
            # Libraries often derive the free memory from the used memory.
            dropped.add("memory_free_bytes")
    partitions = report.partitions and tuple(map(plausible, report.partitions))
    if not dropped and not partitions:
        return report
    unreadable = len(dropped) + sum(part.unreadable_fields for part in partitions or ())
    return replace(
        report,
        readings={name: value for name, value in kept.items() if name not in dropped},
        partitions=partitions,
        unreadable_fields=report.unreadable_fields + unreadable,
    )
