"""One poll as the daemon sees it, and whom to blame if it never ends."""

import signal
import time
from dataclasses import dataclass, field

from nodetally.supervisor.plausible import plausible
from nodetally.supervisor.report import Sighting
from nodetally_probes import protocol
from nodetally_probes.report import Identity, Listing

# Sent by an operator or the out-of-memory killer: the device being read had no part in it.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)


@dataclass
class Round:
    """What a worker has said since it was last asked."""

    progress_at: float = field(default_factory=time.monotonic)
    listing: Listing | None = None
    identities: dict[str, Identity] = field(default_factory=dict)
    answers: dict[str, Sighting] = field(default_factory=dict)
    # Slots begun and not answered, oldest first, each with its place in the order of beginning.
    in_flight: dict[str, int] = field(default_factory=dict)
    garbled: bool = False
    ended: bool = False
    timed_out: bool = False
    exit_status: int | None = None
    _begun: int = 0
    _latest_answered: int = 0

    def record(self, message: protocol.Message) -> None:
        """Take in one message."""
        slots = self.listing.slots if self.listing else ()
        match message:
            case protocol.Listed(listing) if self.listing is None:
                self.listing = listing
                self.progress_at = time.monotonic()
            # One slot may be begun twice; a worker that goes on beyond that earns no more time.
            case protocol.Began(slot) if slot in slots and self._begun <= len(slots):
                self._begun += 1
                self.in_flight[slot] = self._begun
                self.progress_at = time.monotonic()
            case protocol.Identified(slot, identity) if slot in slots:
                self.identities[slot] = identity
            case protocol.Answered(slot, report, failed) if slot in slots:
                self._latest_answered = max(self._latest_answered, self.in_flight.pop(slot, 0))
                self.answers[slot] = Sighting(plausible(report), time.monotonic(), failed)
            case protocol.Opened() | protocol.Ended():
                self.ended = True

    @property
    def killed_from_outside(self) -> bool:
        """Whether the worker's death says nothing about the library."""
        return self.exit_status is not None and -self.exit_status in _OUTSIDE_SIGNALS

    @property
    def silent(self) -> bool:
        """Whether several devices were asked and none answered."""
        return self.timed_out and not self.answers and len(self.in_flight) > 1

    def culprits(self) -> list[str]:
        """The slots that are surely at fault."""
        stalled = [slot for slot in self.in_flight if slot not in self.answers]
        if self.ended or self.garbled or self.killed_from_outside or not stalled:
            return []
        if not self.timed_out:
            return stalled if len(self.in_flight) == 1 else []
        # If nothing begun later got through, the rest may only be queued behind the first.
        return stalled if self._latest_answered > self.in_flight[stalled[0]] else stalled[:1]
