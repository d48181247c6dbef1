"""What the kernel log's source hands to the merge."""

from dataclasses import dataclass
from typing import NamedTuple

from nodetally.api import KernelLogStatus
from nodetally_probes.api.log import Signal


class LogEntry(NamedTuple):
    """A signal, with its line."""

    # Whose pattern matched; None for a PCIe error, which is about any vendor's cards.
    vendor: str | None
    signal: Signal
    line: str
    sequence: int
    # The line's own time, as a timestamp and on the monotonic clock.
    time: str
    at: float
    # The line was there when the log was opened, so an earlier daemon may have acted on it.
    is_backlog: bool
    # Repeats are folded into the last of them.
    repeats: int = 1


@dataclass(frozen=True)
class LogReport:
    """The entries since the last report, oldest first."""

    status: KernelLogStatus
    entries: tuple[LogEntry, ...] = ()
