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

    # How the device last failed: `timed_out` or `crashed`.
    condition: Condition
    trials: Backoff
    # When another device first answered while the suspect did not. `grace` counts from then.
    singled_out_at: float = math.inf
    # Whether the suspect's last trial could be held; None before its first trial.
    was_tried: bool | None = None
    # The suspect has failed a trial that counts, and is convicted when another device answers.
    has_failed_alone: bool = False
    is_convicted: bool = False

    @property
    def has_crashed(self) -> bool:
        return self.condition.finding is Finding.CRASHED


class Outage(NamedTuple):
    """The state of a library that gives no answers."""

    state: ProbeState
    message: str


@dataclass
class _Silence:
    """The time since a failure cost us the worker, in which no device has answered."""

    since: float
    # True until the last call that hung is seen to return. The silence counts against the library
    # only while a call hangs, and not while the daemon is merely slow to ask again.
    is_hanging: bool = False
    # The outage to report, if a call that concerns no device has hung.
    outage: Outage | None = None
    is_convicted: bool = False


class Blame:
    """The suspects among one vendor's slots, and whether its library is silent."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.suspects: dict[str, Suspect] = {}
        self._slots: tuple[str, ...] = ()
        self._silence: _Silence | None = None
        # A device may pass each trial and then crash the main worker again. A backoff for each slot
        # slows that cycle down.
        self._relapses: dict[str, Backoff] = {}

    def listed(self, slots: tuple[str, ...]) -> None:
        """The library has listed its devices."""
        self._slots = slots
        if self._silence:
            self._silence.outage = None

    def answered(self, slot: str, now: float) -> None:
        """A device has answered. Even an error shows that it neither hangs nor crashes."""
        self.suspects.pop(slot, None)
        for suspect in self.suspects.values():
            suspect.singled_out_at = min(suspect.singled_out_at, now)
            suspect.is_convicted |= suspect.has_failed_alone
            if self._silence and self._silence.is_convicted:
                suspect.trials.reset()
        self._silence = None

    def polled(self) -> None:
        """A poll has ended. With no suspects that ends a silence, as every device may be asleep."""
        if not self.suspects:
            self._silence = None

    def failed(self, slot: str, condition: Condition, now: float, *, others_answer: bool) -> None:
        """A call on a device has passed the deadline, or has crashed the worker."""
        suspect = self.suspects.setdefault(
            slot, Suspect(condition, Backoff(self._settings.interval))
        )
        if condition.finding is Finding.CRASHED:
            relapses = self._relapses.setdefault(slot, Backoff(self._settings.interval))
            if now < relapses.due_at + self._settings.grace:
                suspect.trials.due_at = relapses.due_at
            else:
                relapses.reset()
            relapses.failed(now)
        if not others_answer or self._suspects_all():
            self._fall_silent(now).is_hanging = condition.finding is Finding.TIMED_OUT

    def library_hung(self, outage: Outage, since: float) -> None:
        """The library does not answer a call that concerns no device, or cannot be opened."""
        silence = self._fall_silent(since)
        silence.outage, silence.is_hanging = outage, True
        for suspect in self.suspects.values():
            suspect.singled_out_at = math.inf

    def returned(self) -> None:
        """A call that had passed the deadline has returned after all."""
        if self._silence:
            self._silence.is_hanging = False

    def tried(self, slot: str, condition: Condition | None, now: float) -> None:
        """A suspect has failed its trial; or, with no condition, the trial could not be held."""
        if (suspect := self.suspects.get(slot)) is None:
            return
        suspect.was_tried = condition is not None
        if condition:
            suspect.condition = condition
            self.still_fails(slot, now)
            if not suspect.is_convicted and not self.is_library_convicted:
                suspect.trials.reset()
        suspect.trials.failed(now)

    def still_fails(self, slot: str, now: float) -> None:
        """A suspect has failed its trial, or cannot be tried because its call still hangs."""
        suspect = self.suspects[slot]
        grace = 0 if suspect.has_crashed else self._settings.grace
        suspect.has_failed_alone = not self._silence and now >= suspect.singled_out_at + grace
        if self._silence and not suspect.has_crashed:
            self._silence.is_hanging = True

    def interrupted(self, now: float) -> None:
        """Restart the silence: the daemon could not ask, which is not the library's fault."""
        if self._silence:
            self._silence.since = now

    def is_library_overdue(self, now: float) -> bool:
        """Whether the library has been silent for `grace`, and is not yet convicted."""
        if (silence := self._silence) is None or silence.is_convicted or not silence.is_hanging:
            return False
        grace = self._settings.grace
        if not (silence.outage or self._suspects_all()):
            grace = max(grace, _LEAST_SILENT_DEADLINES * self._settings.deadline)
        return now >= silence.since + grace

    def review(self, now: float) -> None:
        """Convict the library if it is overdue."""
        if self._silence and self.is_library_overdue(now):
            self._silence.is_convicted = True

    def forget_slots(self) -> None:
        """Forget the suspects, because the slots now stand for other devices."""
        self.suspects, self._slots, self._relapses = {}, (), {}

    def forget(self) -> None:
        """Forget the suspects and the silence, because the driver was released or has gone."""
        self.forget_slots()
        self._silence = None

    @property
    def outage(self) -> Outage | None:
        """What is wrong with the library as a whole, if anything is."""
        if (silence := self._silence) is None:
            return None
        if silence.is_convicted:
            return silence.outage or Outage(ProbeState.TIMED_OUT, "no device answers")
        if self._suspects_all() and all(
            s.has_crashed and s.was_tried for s in self.suspects.values()
        ):
            return Outage(ProbeState.CRASHED, "on every device")
        return silence.outage and Outage(ProbeState.SILENT, silence.outage.message)

    @property
    def is_library_convicted(self) -> bool:
        return self.outage is not None and self.outage.state is not ProbeState.SILENT

    @property
    def is_undecided(self) -> bool:
        """Whether a device or the library is suspected, and not yet convicted."""
        is_open = self._silence or not all(s.is_convicted for s in self.suspects.values())
        return bool(is_open) and not self.is_library_convicted

    def _suspects_all(self) -> bool:
        return bool(self._slots) and self.suspects.keys() >= set(self._slots)

    def _fall_silent(self, since: float) -> _Silence:
        self._silence = self._silence or _Silence(since)
        self._silence.since = min(self._silence.since, since)
        for suspect in self.suspects.values():
            suspect.has_failed_alone = False
        return self._silence
