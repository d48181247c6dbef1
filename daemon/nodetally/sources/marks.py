"""Operators' marks as a source, and the timing of their pauses."""

import asyncio
import math
from collections.abc import Callable
from dataclasses import replace

from nodetally.settings import Settings
from nodetally.sources.source import Publish
from nodetally.state import marks, pauses
from nodetally.state.marks import Marks
from nodetally.state.records import Mark
from nodetally.system.clock import Clock
from nodetally.system.threads import DiskCall

# Timers stand still while the host is suspended, and a pause does not.
_LONGEST_SLEEP_SECONDS = 10
# A request for the node waits this long for a slow disk. A command waits 3 s for that request.
_READ_SECONDS = 2


class MarkSource:
    """Reads the state folder's marks once in each interval. A disk that hangs stops nothing."""

    def __init__(
        self, settings: Settings, clock: Clock, is_owner: Callable[[], bool], publish: Publish
    ) -> None:
        self._settings = settings
        self._folder = settings.state_folder
        self._clock = clock
        self._is_owner = is_owner
        self._publish = publish
        self._reading = DiskCall(self._read)
        self._reading_since = math.inf
        self._reads_begun = self._reads_ended = 0
        self._marks = marks.read(self._folder)
        # The uptime at which each pause ends.
        self._pause_ends: dict[Mark, float] = {}
        self._pauses_changed: set[asyncio.Event] = set()
        self._watchers: list[Callable[[], None]] = []
        self._tokens: set[str] = set()
        self._report(self._marks)

    def watch(self, callback: Callable[[], None]) -> None:
        """Call back whenever a mark has come or gone."""
        self._watchers.append(callback)

    async def poll(self) -> None:
        """Report the marks as of now; while the disk blocks, as they last were."""
        # A read that is under way may have listed the folder before the caller's mark was there.
        wanted = self._reads_begun + 1
        problem = None
        try:
            async with asyncio.timeout(_READ_SECONDS):
                while self._reads_ended < wanted and not self._has_taken(_READ_SECONDS):
                    await self._reading.start()
        except TimeoutError:
            pass
        except OSError as error:
            problem = f"{self._folder} cannot be read: {error.strerror}"
        if self._has_taken(self._settings.deadline):
            problem = f"reading {self._folder} blocks"
        self._report(replace(self._marks, problems=(problem,)) if problem else self._marks)

    async def run(self) -> None:
        """Read until cancelled."""
        while True:
            await self._clock.sleep(self._settings.interval)
            await self.poll()

    def pause_left(self) -> float:
        """Seconds until polling resumes; 0 if it is not paused."""
        return max([0, *(end - self._clock.uptime() for end in self._pause_ends.values())])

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

    def _has_taken(self, seconds: float) -> bool:
        return self._clock.now() >= self._reading_since + seconds

    def _read(self) -> None:
        self._reading_since = self._clock.now()
        self._reads_begun += 1
        seen, self._marks = self._marks, marks.read(self._folder, self._marks)
        if self._is_owner():
            marks.tidy(self._folder, seen, self._clock.wall().timestamp())
        self._reading_since, self._reads_ended = math.inf, self._reads_begun

    def _report(self, found: Marks) -> None:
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
        self._publish(replace(found, ended_pauses=frozenset(ended)))
        if found.files.keys() != self._tokens:
            self._tokens = set(found.files)
            for callback in self._watchers:
                callback()
