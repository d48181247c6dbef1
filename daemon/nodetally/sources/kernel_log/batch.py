"""The signals that wait to be published, with repeats folded so that a flood takes no memory."""

from collections.abc import Iterator
from dataclasses import dataclass

from nodetally.sources.kernel_log.kmsg import LogRecord
from nodetally_probes.api.log import Signal

_MOST_RUNS = 512


@dataclass
class _Run:
    vendor: str | None
    signal: Signal
    first: LogRecord
    last: LogRecord
    repeats: int = 0


class Batch:
    """Keeps each signal's first line, which dates a fault, and its last line, which renews it."""

    def __init__(self) -> None:
        self._runs: list[_Run] = []
        self._open: dict[tuple[str | None, Signal], _Run] = {}

    def __len__(self) -> int:
        return len(self._runs)

    @property
    def is_full(self) -> bool:
        """Whether the batch should be published without waiting."""
        return len(self._runs) >= _MOST_RUNS

    def add(self, vendor: str | None, signal: Signal, record: LogRecord) -> bool:
        """Add a signal, and return whether it is more than a repeat."""
        if run := self._open.get((vendor, signal)):
            run.last = record
            run.repeats += 1
            return False
        self._runs.append(run := _Run(vendor, signal, record, record))
        if signal.cures:
            # A fault that comes back after a cure must stay behind that cure.
            self._open.clear()
        else:
            self._open[vendor, signal] = run
        return True

    def __iter__(self) -> Iterator[tuple[str | None, Signal, LogRecord, int]]:
        """Each signal with a record, and the number of lines that this stands for."""
        for run in self._runs:
            yield run.vendor, run.signal, run.first, 1
            if run.repeats:
                yield run.vendor, run.signal, run.last, run.repeats
