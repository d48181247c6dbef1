"""Operators' marks as a source, and the timing of their pauses."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from nodetally.api.sources import SourceStatus
from nodetally.facts.marks import Mark, Marks
from nodetally.settings import Settings
from nodetally.sources.polled import Polled
from nodetally.sources.source import Publish
from nodetally.state import marks, pauses
from nodetally.system.clock import Calendar, Clock
from nodetally.times import epoch_timestamp

# Timers stand still while the host is suspended, and a pause does not.
_LONGEST_SLEEP_SECONDS = 10
# A request for the node waits this long for a slow disk. A command waits 3 s for that request.
_READ_SECONDS = 2
# The end of a pause is warned of for this share of its length, and for so long at most.
_WARNING_SHARE, _WARNING_SECONDS = 0.25, 600


class MarkSource:
    """Reads the state folder's marks once in each interval. A disk that hangs stops nothing."""

    def __init__(
        self,
        settings: Settings,
        clock: Clock,
        calendar: Calendar,
        is_owner: Callable[[], bool],
        publish: Publish,
    ) -> None:
        self._folder = settings.state_folder
        self._clock, self._calendar = clock, calendar
        self._is_owner = is_owner
        self._publish = publish
        self._polled = Polled(
            f"reading {self._folder}",
            self._read,
            clock,
            self._report,
            interval=settings.interval,
            deadline=_READ_SECONDS,
        )
        self.run = self._polled.run
        self._marks = marks.read(self._folder)
        # The uptime at which each pause ends.
        self._pause_ends: dict[Mark, float] = {}
        # The uptime from which each pause's end is warned of.
        self._warns_from: dict[Mark, float] = {}
        self._pauses_changed: set[asyncio.Event] = set()
        self._watchers: list[Callable[[], None]] = []
        self._tokens: set[str] = set()
        self._report(SourceStatus(), self._marks)

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever a mark has come or gone."""
        self._watchers.append(callback)

    async def poll(self) -> None:
        """Report the marks as of now; while the disk blocks, as they last were."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_READ_SECONDS):
                await self._polled.poll()

    def pause_left(self) -> float:
        """Seconds until polling resumes; 0 if it is not paused."""
        return max([0, *(end - self._clock.uptime() for end in self._pause_ends.values())])

    @property
    def is_paused_by_a_person(self) -> bool:
        """False during a pause that a repair alone has asked for."""
        return any(
            not m.ends_with and end > self._clock.uptime() for m, end in self._pause_ends.items()
        )

    async def until_paused_is(self, paused: bool) -> None:
        """Wait for a pause to begin, or to end."""
        self._pauses_changed.add(changed := asyncio.Event())
        try:
            # One look at the clock decides both whether to wait and for how long.
            while ((left := self.pause_left()) > 0) != paused:
                changed.clear()
                if left:
                    await self._clock.sleep(min(left, _LONGEST_SLEEP_SECONDS), changed)
                else:
                    await changed.wait()
        finally:
            self._pauses_changed.remove(changed)

    def _read(self) -> Marks:
        found = marks.read(self._folder, self._marks)
        if self._is_owner():
            marks.tidy(self._folder, self._marks, self._calendar.epoch())
        return found

    def _report(self, status: SourceStatus, found: Marks | None = None) -> None:
        self._marks = found = found or self._marks
        known = self._pause_ends
        self._pause_ends = {
            mark: known[mark] if mark in known else pauses.end_of(mark, self._clock)
            for mark in found.of("pause")
        }
        if self._pause_ends != known:
            for changed in self._pauses_changed:
                changed.set()
        ended = (
            mark.token for mark, end in self._pause_ends.items() if end <= self._clock.uptime()
        )
        problems = (*found.problems, *self._ending_pauses())
        self._publish(status, replace(found, problems=problems, ended_pauses=frozenset(ended)))
        if found.files.keys() != self._tokens:
            self._tokens = set(found.files)
            for callback in self._watchers:
                callback()

    def _ending_pauses(self) -> Iterator[str]:
        """A pause that runs out has the daemon open a driver that may be half installed."""
        now, known = self._clock.uptime(), self._warns_from
        self._warns_from = {
            mark: known.get(mark, end - min((end - now) * _WARNING_SHARE, _WARNING_SECONDS))
            for mark, end in self._pause_ends.items()
        }
        for mark, end in self._pause_ends.items():
            if self._warns_from[mark] <= now < end and not mark.ends_with:
                when = epoch_timestamp(mark.until or 0)
                yield f"the pause ends at {when}; to extend it, run `nodetally pause` again"
