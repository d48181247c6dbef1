"""What goes into the merge, and what one merge hands to the next."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetally.api import CheckResult, KernelLogStatus, Node
from nodetally.api.sources import SourceStatus
from nodetally.facts.faults import Findings
from nodetally.facts.host import HostFacts
from nodetally.facts.kernel_log import LogEntry
from nodetally.facts.marks import Marks
from nodetally.facts.pace import Pace
from nodetally.facts.pods import Assignments
from nodetally.facts.ports import PortScan
from nodetally.facts.stored import State
from nodetally.facts.vendors import NEVER, VendorReport
from nodetally.flaps import Flaps
from nodetally.settings import Settings
from nodetally_probes.api import DeviceEvent


@dataclass(frozen=True)
class Inputs:
    """Everything that the merge may look at."""

    settings: Settings
    environ: Mapping[str, str]
    host: HostFacts
    reports: Mapping[str, VendorReport]
    # One instant three ways: on the monotonic clock, as a timestamp, and by the `Calendar`.
    now: float
    time: str = ""
    epoch: float = 0
    marks: Marks = field(default_factory=Marks)
    # Events since the last merge, each with its vendor.
    events: tuple[tuple[str, DeviceEvent], ...] = ()
    # Every source that there is, by its name, with its latest findings if it has any.
    findings: Mapping[str, Findings | None] = field(default_factory=dict)
    sources: Mapping[str, SourceStatus] = field(default_factory=dict)
    warnings: tuple[str, ...] = ()
    kernel_log: KernelLogStatus = field(default_factory=KernelLogStatus)
    # The kernel log's entries since the last merge.
    log_entries: tuple[LogEntry, ...] = ()
    # The time of the last event in the history as it was loaded; None if that was empty.
    history_ends: str | None = None
    # None until the ports have been read.
    ports: PortScan | None = None
    assignments: Assignments = field(default_factory=Assignments)
    # By the name of the check's source.
    checks: Mapping[str, CheckResult] = field(default_factory=dict)
    # True if no second reading will come, as for a command that asks no daemon. The first reading
    # then counts as two.
    is_one_look: bool = False


class EventCount(NamedTuple):
    """How often a card has had one event. Times are on the monotonic clock."""

    # How often the library reported the event, and how often the kernel log did.
    heard: int = 0
    logged: int = 0
    last_at: float = NEVER
    # When a log line last called the event harmless.
    harmless_at: float = NEVER
    # Whether the event has come since the last `clear` or cure.
    stands: bool = False

    @property
    def total(self) -> int:
        """The larger count. Library and log report mostly the same events, and both miss some."""
        return max(self.heard, self.logged)


class Announcement(NamedTuple):
    """The first of a run of events, for the history."""

    card: str
    code: str
    line: str = ""


@dataclass(frozen=True)
class CardState:
    """What is known of a card from this run of the daemon alone, and is not stored."""

    listed: bool = False
    has_worked: bool = False
    # Whether the card was unreadable the last time that its slot was known for sure.
    was_unreadable: bool = False
    # How many answers the card has given, and when the last answer was read.
    reads: int = 0
    read_at: float = NEVER
    # The card's outages, timed in `reads`, and whether the last was its own fault
    # and not its driver's.
    outages: Flaps = field(default_factory=Flaps)
    own_outage: bool = False
    events: dict[str, EventCount] = field(default_factory=dict)
    # Whether the driver last asked for a recovery; None if it cannot say, and False until read.
    asks_for_recovery: bool | None = False
    # When memory was first found left over, by partition; the whole card is under None.
    leftover_since: Mapping[str | None, float] = field(default_factory=dict)
    pace: Pace = field(default_factory=Pace)


@dataclass(frozen=True)
class Snapshot:
    """The result of a merge."""

    node: Node
    # The monotonic time at which the same inputs would give another result.
    expires_at: float
    state: State
    # By the card's UUID, or its id if it has none.
    card_states: Mapping[str, CardState] = field(default_factory=dict)
    announcements: tuple[Announcement, ...] = ()
