"""Which worker is polled, and how another takes over from it with no gap in the listening."""

import asyncio
import time
from collections.abc import Callable

from nodetally.settings import Settings
from nodetally.sources.workers.pool import Pool
from nodetally.sources.workers.worker import Worker
from nodetally_probes.api import Options, ProbeError, ProbeState
from nodetally_probes.api.pci import Function

_MAX_OUTGOING = 3
_LISTENING_DEADLINES = 10
# How often a blocked worker is checked while its successor opens, since either may be ready first.
_LOOK_SECONDS = 0.1
# After these failures the devices may still work, and a worker that is already open can show that.
UNCLEAR = (
    *(ProbeState.TIMED_OUT, ProbeState.CRASHED, ProbeState.STUCK, ProbeState.FAILED),
    *(ProbeState.SILENT, ProbeState.NO_WORKER),
)


def has_time_for_trial(settings: Settings) -> bool:
    """Whether `grace` is long enough to listen to a hung device first, and then to try it."""
    return settings.grace > 2 * settings.deadline


class Handover:
    """Owns the main worker, its successor while that opens, and the outgoing ones."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        options: Callable[[], Options],
        on_loss: Callable[[ProbeError], None],
    ) -> None:
        """`on_loss` is told of each worker that fails, or cannot be opened."""
        self._pool, self._settings, self._options, self._on_loss = pool, settings, options, on_loss
        self._successor: asyncio.Task[Worker | ProbeError] | None = None
        self._successors_bus: tuple[Function, ...] = ()
        # The workers that are no longer polled, and only listen.
        self._outgoing: list[Worker] = []
        self._listened_alone = False
        self.main: Worker | None = None
        # The cards that were on the bus when the main worker's library was opened.
        self.bus: tuple[Function, ...] = ()
        # Why the main worker could not be replaced, when that was last tried.
        self.setback: ProbeError | None = None

    async def usable_main(self, bus: tuple[Function, ...]) -> Worker | None:
        """The main worker; None if there has been none for a deadline. Raises ProbeError."""
        give_up = time.monotonic() + self._settings.deadline
        while True:
            if (main := self.main) and (main.failure or not main.process.takes_requests):
                self.retire_main()
                if main.failure:
                    self._on_loss(main.failure)
                    raise main.failure
            self._take_over()
            if self.main and self.main.is_usable:
                return self.main
            if self.main and self.must_leave(self.main):
                self.retire_main()
            self._dismiss(self.must_leave)
            if time.monotonic() >= give_up:
                return None
            await asyncio.wait([self.renew(bus)], timeout=_LOOK_SECONDS)

    def renew(self, bus: tuple[Function, ...]) -> asyncio.Task[Worker | ProbeError]:
        """Open a successor in the background. It takes over at the first poll after it is ready."""
        if self._successor is None:
            self._successor, self._successors_bus = asyncio.create_task(self._open()), bus
        return self._successor

    def retire_main(self) -> None:
        """Stop polling the main worker. It may stay to hear events or await a hung call."""
        if (worker := self.main) is None:
            return
        self.main = None
        self._outgoing = [other for other in self._outgoing if other in self._pool.active]
        is_lost = worker.failure and worker.failure.state is ProbeState.NO_WORKER
        has_news = (worker.listens or worker.hung) and worker.process.takes_requests
        if has_news and not is_lost and len(self._outgoing) < _MAX_OUTGOING:
            self._outgoing.append(worker)
        else:
            self._pool.stop(worker)

    def must_leave(self, worker: Worker) -> bool:
        """Whether a worker has hung for so long that it must make way for a trial.

        A hung GPU raises its Xid some time into the hang, and only a worker that was already
        listening hears it. So such a worker stays for as long as the trial can wait.
        """
        grace, deadline = self._settings.grace, self._settings.deadline
        is_awaited = has_time_for_trial(self._settings)
        seconds = grace - deadline if is_awaited else _LISTENING_DEADLINES * deadline
        ages = (time.monotonic() - hung_at for hung_at in worker.hung.values())
        return any(age >= seconds for age in ages)

    def after_success(self) -> None:
        """Stop spare workers, now that the main worker listens to all but the suspects."""
        self._dismiss(lambda worker: not worker.hung or self.must_leave(worker))
        # Once the main worker has been the only listener for a whole poll, no
        # duplicate event can still arrive.
        alone = self._pool.listeners() == [self.main]
        if self.main and alone and self._listened_alone:
            self.main.duplicates.forget()
        self._listened_alone = alone

    def dismiss_all(self) -> None:
        """Stop the main worker and the outgoing ones."""
        self.retire_main()
        self._dismiss(lambda worker: True)

    async def release(self) -> None:
        """End every process."""
        if self._successor:
            self._successor.cancel()
        self.main = self._successor = None
        await self._pool.stop_all()

    async def _open(self) -> Worker | ProbeError:
        try:
            return await self._pool.open(self._options())
        except ProbeError as error:
            return error

    def _take_over(self) -> None:
        if self._successor is None or not self._successor.done():
            return
        outcome, self._successor = self._successor.result(), None
        if isinstance(outcome, Worker):
            self.retire_main()
            self.main, self.bus, self.setback = outcome, self._successors_bus, None
            return
        self.setback = outcome
        self._on_loss(outcome)
        # If a new process cannot open the library, a job cannot either. Polling the old worker
        # would hide that failure.
        if outcome.state not in UNCLEAR or not (self.main and self.main.is_usable):
            raise outcome

    def _dismiss(self, is_done: Callable[[Worker], bool]) -> None:
        for worker in filter(is_done, self._outgoing):
            self._pool.stop(worker)
