"""The time. It is passed to whatever needs it, so that a test can move it instead of sleeping."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import UTC, datetime

_DRIFT_SECONDS = 5


class Clock:
    """The host's clocks, and timers on the running event loop."""

    def now(self) -> float:
        """Monotonic seconds, the same in every process. They stand still during a suspend."""
        return time.monotonic()

    def uptime(self) -> float:
        """Seconds since the boot, the same in every process. No one can set them."""
        return time.clock_gettime(time.CLOCK_BOOTTIME)

    def wall(self) -> datetime:
        """The time for people. It can be set, so nothing is timed by it."""
        return datetime.now(UTC)

    def call_later(self, seconds: float, callback: Callable[[], None]) -> Callable[[], None]:
        """Start a timer, and return the function that cancels it."""
        return asyncio.get_running_loop().call_later(seconds, callback).cancel

    async def sleep(self, seconds: float, alarm: asyncio.Event | None = None) -> None:
        """Wait. Whoever sets `alarm` ends the wait early, and it is left set either way."""
        alarm = alarm or asyncio.Event()
        cancel = self.call_later(seconds, alarm.set) if seconds < math.inf else lambda: None
        try:
            await alarm.wait()
        finally:
            cancel()


class Calendar:
    """The time by which stored things expire, such as a cordon or a count of faults.

    It follows the wall clock, but accepts a step forward only once the step has lasted.
    """

    def __init__(self, clock: Clock, settling_seconds: float) -> None:
        self._clock, self._settling_seconds = clock, settling_seconds
        # The believed wall time of the boot, and the uptime at which the clock last agreed with it.
        self._booted, self._agreed_at = 0.0, -math.inf

    def epoch(self) -> float:
        """Seconds since the epoch."""
        uptime = self._clock.uptime()
        booted = self._clock.wall().timestamp() - uptime
        has_lasted = uptime >= self._agreed_at + self._settling_seconds
        if has_lasted or abs(booted - self._booted) < _DRIFT_SECONDS:
            self._booted, self._agreed_at = booted, uptime
        return uptime + min(booted, self._booted)
