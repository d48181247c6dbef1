"""What was seen of a host. A capture stores this shape, so add only fields with a default."""

import gzip
import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from nodetally.api import wire
from nodetally.facts.vendors import Answer
from nodetally_probes.api import DeviceEvent, Listing, ProbeState
from nodetally_probes.taps import Sight

FORMAT = 1
CAPTURE = "nodetally capture"
# The most that a replay reads of a file, once that is unpacked.
MAX_BYTES = 128 << 20
# The settings that bear on a verdict or on the map, and name nothing to run, load or write.
REPLAYED_SETTINGS = (
    *("interval", "deadline", "grace", "enforce", "recovery_polls", "sensors", "processes"),
    *("scope", "container", "node", "demo", "exclude", "limits", "resources", "reserved"),
    *("labels", "types", "expect", "policy", "slow_after", "baseline"),
)


@dataclass(frozen=True)
class Sighting:
    """What a look at a path has shown. Each `at` here is on the recorded host's monotonic clock."""

    at: float
    # Relative to the host's root, and with no link in it but perhaps the last part.
    path: str
    sight: Sight
    value: str | list[str] | None = None


@dataclass(frozen=True)
class Poll:
    """How asking one vendor went. A replay gets the devices' answers from the calls."""

    at: float
    vendor: str
    state: ProbeState
    message: str = ""
    listing: Listing | None = None
    # By slot: the answers that no call holds, such as that a device hung or crashed the library.
    outcomes: dict[str, Answer] = field(default_factory=dict)


@dataclass(frozen=True)
class RecordedEvent:
    """An event that a library has announced."""

    at: float
    vendor: str
    event: DeviceEvent


@dataclass(frozen=True)
class LogLine:
    """A line that the kernel wrote at `uptime`, and that was read at `at`."""

    at: float
    sequence: int
    uptime: float
    message: str


@dataclass(frozen=True, kw_only=True)
class Recording:
    """The parts are in the order in which a person would want to read them."""

    summary: tuple[str, ...] = ()
    # The command that made the recording.
    kind: str
    format: int = FORMAT
    # The version of nodetally, for a capture.
    version: str | None = None
    is_anonymous: bool = False
    # When the recording ended, if the file says so.
    time: datetime | None = None
    began: float = 0
    ended: float = 0
    # Whether each device was read just once.
    is_one_look: bool = True
    # What this recording cannot tell.
    untold: tuple[str, ...] = ()
    settings: dict[str, Any] = field(default_factory=dict)
    # The visibility variables, and those that a probe reads.
    variables: dict[str, str] = field(default_factory=dict)
    # None if the log was not read.
    kernel_log: tuple[LogLine, ...] | None = None
    # The state folder's files by name, and when each was written. An unreadable file is None.
    state: dict[str, Any] = field(default_factory=dict)
    state_times: dict[str, float] = field(default_factory=dict)
    # What the running daemon answered at /v1/node.
    daemon: dict[str, Any] | None = None
    polls: tuple[Poll, ...] = ()
    events: tuple[RecordedEvent, ...] = ()
    # Each call has `at`, `vendor`, `name` and `arguments`. A call that returned also has `seconds`,
    # and either `error` or `answer` with `filled`, which holds what it wrote to its arguments.
    calls: tuple[dict[str, Any], ...] = ()
    files: tuple[Sighting, ...] = ()


def packed(recording: Recording) -> bytes:
    """JSON under gzip, with each item of a list on a line of its own, so that zgrep is of use."""

    def lines(part: object) -> str:
        if isinstance(part, list) and part:
            return "[\n" + ",\n".join(map(json.dumps, part)) + "\n]"
        return json.dumps(part)

    parts = (f'"{name}": {lines(part)}' for name, part in wire.as_data(recording).items())
    return gzip.compress(("{" + ",\n".join(parts) + "}\n").encode())
