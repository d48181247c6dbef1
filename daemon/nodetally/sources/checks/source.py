"""When one site check is run."""

from nodetally.api import CheckResult, CheckState
from nodetally.api.sources import SourceStatus
from nodetally.settings.schema import SiteCheck
from nodetally.sources.checks.command import CheckOutcome, Runner
from nodetally.sources.polled import Polled
from nodetally.sources.source import Publish
from nodetally.system.clock import Clock

# How long a killed command gets to exit before the check is reported as blocked.
_KILL_SECONDS = 1


class CheckSource:
    """Runs a check once in each of its intervals, and never while its last run exists."""

    def __init__(self, name: str, check: SiteCheck, clock: Clock, publish: Publish) -> None:
        self._runner, self._publish = Runner(check), publish
        self._polled = Polled(
            f"running the check {name}",
            self._runner.run,
            clock,
            self._take,
            interval=check.interval,
            deadline=check.timeout + _KILL_SECONDS,
        )
        self.result = CheckResult(name)
        publish(self.result)

    async def poll(self) -> None:
        """Do nothing: a command that only looks must not start checks. Stored results stand."""

    async def run(self, *, once: bool = False) -> None:
        """Run the check once, or until cancelled."""
        self._runner.is_stopped = False
        try:
            await (self._polled.poll() if once else self._polled.run())
        finally:
            self._runner.stop()

    def _take(self, status: SourceStatus, outcome: CheckOutcome | None = None) -> None:
        state, message = outcome or (CheckState.UNKNOWN, status.problem)
        streak = self.result.streak + 1 if state is self.result.state else 1
        self.result = CheckResult(self.result.name, state, message, streak)
        self._publish(status, self.result)
