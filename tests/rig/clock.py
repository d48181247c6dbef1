"""A clock that only the test moves."""

import asyncio
from datetime import UTC, datetime, timedelta

from nodetally.system.clock import Clock


class ManualClock(Clock):
    def __init__(self):
        self.seconds, self._timers = 1000.0, {}
        # How far the wall clock has been set ahead.
        self.step = 0

    def now(self):
        return self.seconds

    def uptime(self):
        return self.seconds

    def wall(self):
        return datetime(2026, 1, 1, tzinfo=UTC) + timedelta(seconds=self.seconds + self.step)

    def call_later(self, seconds, callback):
        self._timers[key := object()] = self.seconds + seconds, callback
        return lambda: self._timers.pop(key, None)

    async def advance(self, seconds=0):
        """Fire the timers on the way in order, and let the tasks that they wake run."""
        end = self.seconds + seconds
        while True:
            for _ in range(20):
                await asyncio.sleep(0)
            due = [key for key, (at, _) in self._timers.items() if at <= end]
            if not due:
                break
            at, callback = self._timers.pop(min(due, key=lambda key: self._timers[key][0]))
            self.seconds = max(self.seconds, at)
            callback()
        self.seconds = end
