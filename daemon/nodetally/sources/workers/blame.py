"""Who is at fault for a hang or a crash: one device, the whole library, or nobody yet.

A call that hangs may only be waiting for a lock, which any process on the host may hold. So it
makes its device a suspect, and no more. A suspect is convicted when it fails again in a trial of
its own, and other devices answer before and after that. If none answers, the library is at fault.

This module is told what happened and when. It reads no clock and starts nothing.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from nodetally.settings import Settings
from nodetally.sources.workers.backoff import Backoff
from nodetally_probes.api import Condition, Finding, ProbeState

# While some devices have not been asked yet, the library gets at least so many deadlines to answer.
# That is time enough to get past two hung devices, however short `grace` is.
_LEAST_SILENT_DEADLINES = 3


@dataclass
class Suspect:
    """A device that the main worker must not touch."""

    # What it last did: `timed_out` or `crashed`.
    condition: Condition
    trials: Backoff
    # When another device first answered while this one did not. Its `grace` counts from then.
    singled_out_at: float = math.inf
    was_tried: bool = False
    # It has failed a trial that counts, and is convicted as soon as another device answers.
    has_failed_alone: bool = False
    is_convicted: bool = False

    @property
    def has_crashed(self) -> bool:
        return self.condition.finding is Finding.CRASHED


class Outage(NamedTuple):
    """The state of a library that gives no answers."""

    state: ProbeState
    message: str


class Blame:
    """The suspects among one vendor's slots, and for how long its library has been silent."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.suspects: dict[str, Suspect] = {}
        self._slots: tuple[str, ...] = ()
        # When a failure cost us the worker, if no device has answered since.
        self._silent_since = math.inf
        # What the library comes to after `grace`, if a call that concerns no device has hung.
        self._outage: Outage | None = None

    def listed(self, slots: tuple[str, ...]) -> None:
        """The library has listed its devices."""
        self._slots, self._outage = slots, None

    def answered(self, slot: str, now: float) -> None:
        """A device has answered. Even an error shows that it neither hangs nor crashes."""
        self.suspects.pop(slot, None)
        for suspect in self.suspects.values():
            suspect.singled_out_at = min(suspect.singled_out_at, now)
            suspect.is_convicted |= suspect.has_failed_alone
            if self._silent_since < math.inf:
                suspect.trials.reset()
        self._silent_since, self._outage = math.inf, None

    def polled(self) -> None:
        """A poll has ended, which is all that a library with no device awake can show."""
        if not self.suspects:
            self._silent_since = math.inf

    def failed(self, slot: str, condition: Condition, now: float, *, others_answer: bool) -> None:
        """A call on a device has passed the deadline, or has crashed the worker."""
        self.suspects.setdefault(slot, Suspect(condition, Backoff(self._settings.interval)))
        if not others_answer or self._suspects_all():
            self._fall_silent(now)

    def library_hung(self, outage: Outage, since: float) -> None:
        """The library does not answer a call that concerns no device, or cannot be opened."""
        self._outage = outage
        self._fall_silent(since)
        for suspect in self.suspects.values():
            suspect.singled_out_at = math.inf

    def tried(self, slot: str, condition: Condition | None, now: float) -> None:
        """A suspect has failed its trial; or, with no condition, the trial could not be held."""
        if (suspect := self.suspects.get(slot)) is None:
            return
        if condition:
            suspect.condition, suspect.was_tried = condition, True
            self.still_fails(slot, now)
        if not suspect.is_convicted and not self._is_library_convicted(now):
            suspect.trials.reset()
        suspect.trials.failed(now)

    def still_fails(self, slot: str, now: float) -> None:
        """A suspect has failed its trial, or cannot be tried because its call still hangs."""
        suspect, others_answer = self.suspects[slot], self._silent_since == math.inf
        grace = 0 if suspect.has_crashed else self._settings.grace
        suspect.has_failed_alone = others_answer and now >= suspect.singled_out_at + grace

    def interrupted(self, now: float) -> None:
        """We could not ask, for trouble of our own. That time is no silence of the library's."""
        if self._silent_since < math.inf:
            self._silent_since = now

    def forget_slots(self) -> None:
        """The slots have come to mean other devices, so nothing is known of them."""
        self.suspects, self._slots = {}, ()

    def forget(self) -> None:
        """The driver was let go or has gone, so nothing is known of the library either."""
        self.forget_slots()
        self._silent_since, self._outage = math.inf, None

    def outage(self, now: float) -> Outage | None:
        """What is wrong with the library as a whole, if anything is."""
        suspects, silence = self.suspects.values(), now - self._silent_since
        grace = self._settings.grace
        if self._outage:
            return (
                self._outage
                if silence >= grace
                else Outage(ProbeState.SILENT, self._outage.message)
            )
        if not self._suspects_all():
            grace = max(grace, _LEAST_SILENT_DEADLINES * self._settings.deadline)
        elif all(suspect.has_crashed and suspect.was_tried for suspect in suspects):
            return Outage(ProbeState.CRASHED, "on every device")
        return Outage(ProbeState.TIMED_OUT, "no device answers") if silence >= grace else None

    def is_undecided(self, now: float) -> bool:
        """Whether a device or the library is suspected, and not yet convicted."""
        is_open = self._outage or not all(s.is_convicted for s in self.suspects.values())
        return bool(is_open) and not self._is_library_convicted(now)

    def _is_library_convicted(self, now: float) -> bool:
        outage = self.outage(now)
        return outage is not None and outage.state is not ProbeState.SILENT

    def _suspects_all(self) -> bool:
        return bool(self._slots) and self.suspects.keys() >= set(self._slots)

    def _fall_silent(self, since: float) -> None:
        self._silent_since = min(self._silent_since, since)
        for suspect in self.suspects.values():
            suspect.has_failed_alone = False
