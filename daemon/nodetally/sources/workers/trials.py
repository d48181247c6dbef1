"""Trying each suspect alone, in a throwaway process, one after another."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from nodetally.sources.workers.blame import Blame
from nodetally.sources.workers.pool import Pool
from nodetally.sources.workers.worker import Result
from nodetally_probes.api import Condition, Options, ProbeError
from nodetally_probes.worker.protocol import Answered, Listed, Request


class Trials:
    """Holds the trials that are due, and tells `Blame` how each has ended."""

    def __init__(
        self, pool: Pool, blame: Blame, options: Callable[[], Options], on_end: Callable[[], None]
    ) -> None:
        self._pool, self._blame, self._options, self._on_end = pool, blame, options, on_end
        self._task: asyncio.Task[None] | None = None

    def start_next(self, slots: tuple[str, ...]) -> None:
        """Start the trial that has been due for longest, unless one is under way."""
        suspects, now = self._blame.suspects, time.monotonic()
        # A slot in which a worker is still stuck is skipped: a second worker would get stuck too.
        free = [slot for slot in suspects if slot not in self._pool.occupied(slots)]
        due = [slot for slot in free if suspects[slot].trials.due_at <= now]
        if due and (self._task is None or self._task.done()):
            slot = min(due, key=lambda slot: suspects[slot].trials.due_at)
            self._task = asyncio.create_task(self.hold(slot, slots))

    def cancel(self) -> None:
        """End the trial that is under way, with no result."""
        if self._task:
            self._task.cancel()

    async def hold(self, slot: str, slots: tuple[str, ...]) -> None:
        """Try one suspect. `slots` is the listing that `slot` belongs to."""
        result = None
        # If the trial's worker cannot be opened, the main worker is renewed, and its successor
        # meets and reports the same failure.
        with contextlib.suppress(ProbeError):
            result = await self._read_alone(slot, slots)
        if isinstance(result, Answered):
            self._blame.answered(slot, time.monotonic())
        else:
            condition = result if isinstance(result, Condition) else None
            self._blame.tried(slot, condition, time.monotonic())
        self._on_end()

    async def _read_alone(self, slot: str, slots: tuple[str, ...]) -> Result:
        worker = await self._pool.open(self._options())
        try:
            listed = await worker.ask(Request("list"))
            if not isinstance(listed, Listed) or listed.listing.slots != slots:
                return None
            return await worker.ask(Request("read", slot, recount=True, wake=True))
        finally:
            self._pool.stop(worker)
