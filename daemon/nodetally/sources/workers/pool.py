"""All of one vendor's worker processes, and the rule that stuck ones never pile up."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from nodetally.settings import Settings
from nodetally.sources.workers.lock_files import LockFiles, Note
from nodetally.sources.workers.worker import Worker
from nodetally_probes.api import DeviceEvent, Options, ProbeError, ProbeState
from nodetally_probes.linux.children import KILL_WAIT_SECONDS
from nodetally_probes.worker import protocol

# One stuck worker may be one device's fault. Two mean that the driver is stuck, so no more start.
_MAX_STUCK = 2


class Pool:
    """Starts and stops workers."""

    def __init__(
        self,
        vendor: str,
        settings: Settings,
        on_event: Callable[[DeviceEvent], None],
        resident: bool,
    ) -> None:
        """`resident` is false for a command that probes once by itself."""
        self._vendor, self._settings, self._on_event = vendor, settings, on_event
        self._resident = resident
        # A command's workers are counted apart, so that they cannot crowd out the daemon's.
        name = vendor if resident else f"{vendor}-command"
        self._lock_files = LockFiles(settings.state_folder, name)
        # A lock file that is taken and has no worker yet must not be surveyed as an orphan's.
        self._using_lock_files = asyncio.Lock()
        self._orphans: list[Note] = []
        # The workers that were asked to stop, each with the task that ends its process.
        self._stopping: dict[Worker, asyncio.Task[None]] = {}
        # The workers in use, oldest first.
        self.active: list[Worker] = []
        self.on_return: Callable[[], None] = lambda: None
        self.starts = 0
        self.garbled_lines = 0

    async def open(self, options: Options) -> Worker:
        """Start a worker and wait until its library is open. Raises ProbeError."""
        await self._wait_for_room()
        worker = await self._start()
        seconds = self._settings.init_deadline + self._settings.grace
        try:
            if isinstance(await worker.ask(protocol.Open(options), seconds), protocol.Opened):
                return worker
            message = f"opening the library took more than {seconds:g}s"
            raise worker.failure or ProbeError(ProbeState.TIMED_OUT, message)
        except BaseException:
            self.stop(worker)
            raise

    def stop(self, worker: Worker) -> None:
        """Stop a worker in the background."""
        if worker in self.active:
            self.active.remove(worker)
            worker.give_up(None)
            self._stopping[worker] = worker.process.stop()

    async def stop_all(self) -> None:
        """Stop every worker, and wait for as long as that may take."""
        for worker in list(self.active):
            self.stop(worker)
        if self._stopping:
            await asyncio.wait(self._stopping.values())

    def workers(self) -> list[Worker]:
        """The workers that are in use, and the stopped workers whose processes still exist."""
        for worker, stopping in list(self._stopping.items()):
            if stopping.done() and worker.process.child.status is not None:
                del self._stopping[worker]
        return [*self.active, *(w for w in self._stopping if w.process.child.status is None)]

    def listeners(self) -> list[Worker]:
        """The workers that may still report an event."""
        everyone = (*self.active, *self._stopping)
        return [worker for worker in everyone if worker.listens and worker.process.is_connected]

    def occupied(self, slots: tuple[str, ...], *, for_good: bool = False) -> set[str]:
        """The slots of a listing in which a worker is stuck.

        With `for_good`, only workers that have outlived a kill count.
        """
        killed = [worker for worker, stopping in self._stopping.items() if stopping.done()]
        notes = (*map(_note, killed if for_good else self.workers()), *self._orphans)
        return {slot for note in notes if note.slots == slots for slot in note.hung}

    async def survey(self) -> int:
        """Update the lock files. Returns how many processes should be gone and are not."""
        async with self._using_lock_files:
            ours = {w.lock_path: _note(w) for w in self.workers() if w.lock_path}
            if (orphans := await self._lock_files.survey(ours)) is not None:
                self._orphans = orphans
        return len(self.workers()) - len(self.active) + len(self._orphans)

    async def _start(self) -> Worker:
        async with self._using_lock_files:
            with await self._lock_files.take() or contextlib.nullcontext() as lock:
                deadline = self._settings.deadline
                try:
                    worker = Worker(
                        self._vendor,
                        lock,
                        deadline,
                        self._hear,
                        self._count_garbage,
                        self.on_return,
                    )
                except OSError as error:
                    message = f"it cannot be started ({error.strerror})"
                    raise ProbeError(ProbeState.NO_WORKER, message) from None
            self.active.append(worker)
            self.starts += 1
            return worker

    async def _wait_for_room(self) -> None:
        """Wait until fewer than two workers hang in the driver or have outlived a kill."""
        # A command also waits its turn behind the workers of other commands.
        allowed = protocol.STOP_GRACE_SECONDS + 2 * KILL_WAIT_SECONDS
        allowed += 0 if self._resident else self._settings.deadline
        give_up = time.monotonic() + allowed
        while True:
            lingering = await self.survey()
            hung = [worker for worker in self.active if worker.hung]
            if (stuck := lingering + len(hung)) < _MAX_STUCK:
                return
            has_waited = time.monotonic() >= give_up
            # A worker that can still read is kept. Of the other hung workers the newest is stopped,
            # because the oldest listens to the most GPUs.
            if (idle := [w for w in hung if not w.is_usable]) and (has_waited or not lingering):
                self.stop(idle[-1])
                give_up = time.monotonic() + allowed
            elif has_waited and not self._resident and not any(n.hung for n in self._orphans):
                raise ProbeError(ProbeState.STARTING, "other commands are still probing")
            elif has_waited:
                raise ProbeError(ProbeState.STUCK, f"{stuck} workers cannot be killed")
            await asyncio.sleep(0.05)

    def _hear(self, worker: Worker, event: DeviceEvent) -> None:
        others = (other.duplicates for other in self.listeners() if other is not worker)
        if worker.duplicates.is_news(event, others):
            self._on_event(event)

    def _count_garbage(self) -> None:
        self.garbled_lines += 1


def _note(worker: Worker) -> Note:
    return Note(worker.slots, tuple(slot for slot in worker.hung if slot is not None))
