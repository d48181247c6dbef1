"""What a vendor's source hands to the merge."""

import math
from dataclasses import dataclass

from nodetally_probes.api import DeviceReport, Listing, ProbeState
from nodetally_probes.api.pci import Function

NEVER = -math.inf
# The message of a report whose probe a repair has paused, and no person.
FOR_A_REPAIR = "for a repair"


@dataclass(frozen=True)
class Answer:
    """The latest word on one slot. Times are on the monotonic clock."""

    report: DeviceReport
    read_at: float = NEVER
    # The device could not be read: the report holds who it is, as far as known, and why.
    failed: bool = False
    # The device has hung or crashed the library, and is not yet proved to be at fault.
    suspected: bool = False


@dataclass(frozen=True)
class VendorReport:
    """The latest word from one vendor. In the state `ok` it has an answer for every slot.

    While it is `starting`, it has those of the slots that have answered so far.
    """

    state: ProbeState = ProbeState.STARTING
    message: str = ""
    listing: Listing | None = None
    answers: tuple[Answer, ...] = ()
    taken_at: float = NEVER
    # The cards that were on the bus when the library was opened. It cannot know of later ones.
    bus: tuple[Function, ...] = ()
    last_success_timestamp: float | None = None
    poll_seconds: float | None = None
    polls: int = 0
    worker_starts: int = 0
    workers: int = 0
    discarded: int = 0
    # Trouble of our own.
    warnings: tuple[str, ...] = ()
