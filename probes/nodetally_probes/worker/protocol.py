"""The JSON lines between the daemon and a worker.

The daemon sends `Open`, and then a `Request` for each thing that it wants to know. The worker runs
each request on a thread of its own, and gives one reply to it. A request and its reply name a slot,
or None for the library as a whole, and a slot has one request at a time. The worker keeps no
deadline: the daemon times each request from the last `Calling` that it heard.

Closing the worker's input asks it to stop.
"""

import json
from dataclasses import dataclass
from typing import Literal

from nodetally_probes.api import (
    Condition,
    DeviceEvent,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Options,
    ProbeState,
)

# An upgrade replaces the workers' code under a daemon that still runs, so the two may differ.
VERSION = 2
MAX_LINE_BYTES = 1 << 20
# How long a worker may take to shut its library down before it is killed.
STOP_GRACE_SECONDS = 1.0
ASLEEP = (Condition(Finding.ASLEEP),)
_ENCODER = json.JSONEncoder(default=vars, separators=(",", ":"), check_circular=False)


@dataclass(frozen=True)
class Open:
    """Open the library. The reply is `Opened`."""

    options: Options
    version: int = VERSION
    slot: None = None


@dataclass(frozen=True)
class Request:
    """`list` gets `Listed`, `read` gets `Answered`, and `recount` and `identify` get `Done`.

    Any of them may get `Renumbered` instead, and `identify` gets `Answered` if the device fails.
    """

    action: Literal["list", "recount", "identify", "read"]
    slot: str | None = None
    # Count the devices first, to be sure that the slot still means the same device.
    recount: bool = False
    # Read the device even if it is asleep.
    wake: bool = False


@dataclass(frozen=True)
class Opened:
    """The library is open. A worker that `listens` announces its devices' events."""

    listens: bool
    slot: None = None
    kind: Literal["opened"] = "opened"


@dataclass(frozen=True)
class Listed:
    listing: Listing
    slot: None = None
    kind: Literal["listed"] = "listed"


@dataclass(frozen=True)
class Answered:
    """A device's report. If the device has `failed`, it holds only the identity and the cause."""

    slot: str
    report: DeviceReport
    failed: bool = False
    # Why the device's events are not being heard, if they should be.
    unheard: str | None = None
    kind: Literal["answered"] = "answered"

    @property
    def is_asleep(self) -> bool:
        """Whether the device was left alone, so that this shows nothing about the driver."""
        return self.report.conditions == ASLEEP


@dataclass(frozen=True)
class Done:
    slot: str | None
    kind: Literal["done"] = "done"


@dataclass(frozen=True)
class Renumbered:
    """The library's slots no longer mean the devices that they did when it was last listed."""

    slot: str | None
    kind: Literal["renumbered"] = "renumbered"


@dataclass(frozen=True)
class Calling:
    """The request is alive, and is about to make another call into the vendor's code."""

    slot: str | None
    kind: Literal["calling"] = "calling"


@dataclass(frozen=True)
class Identified:
    """Sent only when a slot's identity is news, and before the worker listens to the device."""

    slot: str
    identity: Identity
    kind: Literal["identified"] = "identified"


@dataclass(frozen=True)
class Announced:
    event: DeviceEvent
    kind: Literal["announced"] = "announced"


@dataclass(frozen=True)
class Failed:
    """The worker is of no more use, whichever request met the failure."""

    state: ProbeState
    message: str
    kind: Literal["failed"] = "failed"


Reply = Opened | Listed | Answered | Done | Renumbered
Message = Reply | Calling | Identified | Announced | Failed


def encode(message: object) -> bytes:
    """Write a dataclass as one line."""
    return _ENCODER.encode(message).encode() + b"\n"
