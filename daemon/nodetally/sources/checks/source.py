"""When one site check is run."""

import asyncio

from nodetally.api import CheckResult, CheckState
from nodetally.settings.schema import SiteCheck
from nodetally.sources.checks.command import Outcome, Run
from nodetally.sources.source import Publish
from nodetally.system.clock import Clock
from nodetally.system.threads import in_thread

# The time that a killed command gets to go, before it is reported while still there.
_KILL_SECONDS = 1


class CheckSource:
    """Runs a check once in each of its intervals, and never while its last run exists."""

    def __init__(self, name: str, check: SiteCheck, clock: Clock, publish: Publish) -> None:
        self._check = check
        self._clock = clock
        self._publish = publish
        self._pending: asyncio.Future[Outcome] | None = None
        self.result = CheckResult(name)
        publish(self.result)

    async def poll(self) -> None:
        """Nothing: a command that only looks starts no site's programs. Stored results stand."""

    async def run(self) -> None:
        """Run the check until cancelled."""
        while True:
            began = self._clock.now()
            await self.run_once()
            if self._pending:
                # A process that waits on a dead mount cannot be killed.
                await asyncio.wait([self._pending])
            await self._clock.sleep(began + self._check.interval - self._clock.now())

    async def run_once(self) -> None:
        """Run the check, and publish its result."""
        run = Run(self._check)
        self._pending = pending = in_thread(run.wait)
        try:
            await asyncio.wait([pending], timeout=self._check.timeout + _KILL_SECONDS)
        finally:
            run.kill()
        try:
            state, message = pending.result() if pending.done() else run.timed_out
        except OSError as error:
            state, message = CheckState.UNKNOWN, f"it cannot be run: {error.strerror}"
        streak = self.result.streak + 1 if state is self.result.state else 1
        self.result = CheckResult(self.result.name, state, message, streak)
        self._publish(self.result)
