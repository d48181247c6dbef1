"""One round of a worker: threads read the devices, and the main thread watches their progress."""

import contextlib
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from nodetally_probes.api import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    ProbeError,
    calls,
)
from nodetally_probes.worker import protocol
from nodetally_probes.worker.devices import ASLEEP, Devices, RenumberedError
from nodetally_probes.worker.pace import Pace
from nodetally_probes.worker.progress import Abandoned, Progress, Read
from nodetally_probes.worker.threads import Threads

_TICK_SECONDS = 0.025
# A tick that comes this late means that the process was frozen or starved.
_FROZEN_SECONDS = 0.25
# A round that has lasted this long tries reading devices side by side.
_SLOW_ROUND_SECONDS = 0.5


class Context(NamedTuple):
    """What lasts from one round to the next."""

    devices: Devices
    pace: Pace
    threads: Threads
    send: Callable[[protocol.Message], None]
    stopping: threading.Event


class _Job(NamedTuple):
    slot: str
    # Set if the device was identified earlier in this round.
    identity: Identity | None = None


class Round:
    """Reads one device at a time, and adds a thread only where that gains something."""

    def __init__(self, poll: protocol.Poll, context: Context) -> None:
        self._poll = poll
        self._devices, self._pace, self._threads, self._send, self._stopping = context
        self._progress = Progress(poll.deadline, self._pace)
        self._began_at = self._repeated_at = self._heartbeat_at = time.monotonic()
        self._over = threading.Event()
        # Guards `_progress` and everything below.
        self._lock = threading.RLock()
        self._pending: deque[_Job] = deque()
        self._answered: list[_Job] = []
        # Threads that are reading, not counting those that were given up on.
        self._readers = 0
        self._result: protocol.Outcome | Exception = "complete"

    def run(self) -> None:
        """Answer the poll. Raises what the probe raises for its library as a whole."""
        self._pace.next_round()
        self._add_reader(first=True)
        last_tick = self._began_at
        while not self._over.wait(_TICK_SECONDS) and not self._stopping.is_set():
            with self._lock:
                now = time.monotonic()
                if now - last_tick > _FROZEN_SECONDS:
                    self._progress.discount(now - last_tick, now)
                last_tick = now
                self._tick(now)
        with self._lock:
            self._over.set()
            for read in list(self._progress.reads):
                self._progress.give_up(read)
            if isinstance(self._result, Exception):
                raise self._result
            if not self._stopping.is_set():
                self._send(protocol.Ended(self._result))

    def _end(self, result: protocol.Outcome | Exception) -> None:
        with self._lock:
            if not self._over.is_set():
                self._result = result
                self._over.set()

    def _tick(self, now: float) -> None:
        progress, poll = self._progress, self._poll
        if now - self._heartbeat_at >= poll.deadline / 4:
            self._heartbeat_at = now
            self._send(protocol.Working())
        for read in progress.hung(now):
            progress.give_up(read)
            self._readers -= 1
            if read.slot is not None:
                self._send(protocol.Hung(read.slot, now))
            if read.slot is None or not progress.is_overtaken(read):
                self._end("blocked")
        if progress.reads and progress.shortest_stall(now) >= poll.deadline:
            self._end("blocked")  # Several calls hang, and any of them may hold the lock.
        unusual = max(poll.repeat_after, 2 * progress.longest_read)
        stalled = min(progress.longest_stall(now), now - self._repeated_at) >= unusual
        if stalled and not self._pending and not poll.serial:
            # Reading the others again keeps them fresh, finds a second fault in time, and shows
            # that the stalled device is not just waiting for a lock.
            self._repeated_at = now
            self._pending.extend(self._answered)
            self._answered = []
        if not self._readers or (self._pending and self._needs_a_reader(now)):
            self._add_reader()

    def _needs_a_reader(self, now: float) -> bool:
        # A reader that is between two devices is about to take the next.
        if self._poll.serial or self._readers > len(self._progress.reads):
            return False
        if self._progress.shortest_stall(now) >= self._pace.patience:
            return True
        # One more reader is enough to find out whether calls queue.
        return self._is_side_by_side(now) and (self._readers < 2 or self._pace.calls_queue is False)

    def _is_side_by_side(self, now: float) -> bool:
        return now - self._began_at > _SLOW_ROUND_SECONDS and not self._pace.calls_queue

    def _add_reader(self, first: bool = False) -> None:
        self._readers += 1
        self._threads.start(partial(self._work, first))

    def _work(self, first: bool) -> None:
        """A reader's thread."""
        try:
            if first:
                self._list()
            job = self._take(may_leave=False)
            while job:
                # A round with a stall lasts long, and may never reach the check at its end. And
                # after a shift, a device that must be skipped would be read in another's slot.
                self._do(job, check_numbering=not first or bool(self._poll.skip))
                job = self._take(may_leave=True)
            self._finish()
        except Abandoned:
            pass
        except RenumberedError:
            self._end("renumbered")
        except Exception as error:  # Raised again on the main thread, which ends the worker.
            self._end(error)

    def _list(self) -> None:
        poll = self._poll
        with self._watched(None):
            listing = self._devices.listing()
        self._send(protocol.Listed(listing, self._began_at))
        same = tuple(poll.slots) == listing.slots
        if poll.only is not None:
            wanted = list(poll.only) if same else []
        else:
            wanted = [slot for slot in listing.slots if not (same and slot in poll.skip)]
        with self._lock:
            self._pending.extend(map(_Job, wanted))

    def _take(self, may_leave: bool) -> _Job | None:
        """The next job; None if there is none, or if another reader is enough for what is left."""
        with self._lock:
            now = time.monotonic()
            another_moves = self._progress.shortest_stall(now) < self._pace.patience
            spare = may_leave and another_moves and not self._is_side_by_side(now)
            if spare or not self._pending or self._over.is_set():
                return None
            return self._pending.popleft()

    def _finish(self) -> None:
        """The last reader to leave ends the round."""
        with self._lock:
            if self._readers > 1 or self._pending or self._over.is_set():
                self._readers -= 1
                return
        with self._watched(None):
            self._devices.check_numbering()
        self._end("complete")

    def _do(self, job: _Job, check_numbering: bool) -> None:
        self._send(protocol.Began(job.slot))
        result = None
        try:
            with self._watched(job.slot) as read:
                asked = self._ask(job, read, check_numbering)
            result = asked
        finally:
            self._send(result if isinstance(result, protocol.Answered) else protocol.Left(job.slot))
        with self._lock:
            if isinstance(result, _Job):
                self._pending.append(result)
            elif not result.failed:
                self._answered.append(_Job(job.slot))

    def _ask(self, job: _Job, read: Read, check_numbering: bool) -> protocol.Answered | _Job:
        """The device's answer, or the job that is left to do."""
        devices, slot, began_at = self._devices, job.slot, time.monotonic()
        try:
            if check_numbering:
                devices.check_numbering()
            if devices.listens and devices.identity(slot) is None:
                # Every device is listened to before any is read, which takes far longer.
                return _Job(slot, devices.identify(slot))
            report = devices.read(slot, job.identity, self._poll.wake)
        except (ProbeError, RenumberedError):
            raise
        except Exception as error:  # The isolation boundary: it costs this device alone.
            # When a card leaves the list, the last index fails though its device is well.
            devices.check_numbering()
            report = DeviceReport(devices.identity(slot) or Identity(), {}, (_explain(error),))
            return protocol.Answered(slot, report, began_at, failed=True)
        read.got_through = report.conditions != ASLEEP
        return protocol.Answered(slot, report, began_at)

    @contextlib.contextmanager
    def _watched(self, slot: str | None) -> Iterator[Read]:
        """Watch this thread's calls. Raises Abandoned at the end if they were given up on."""
        with self._lock:
            read = self._progress.begin(slot)
        calls.watch_this_thread(read)
        try:
            yield read
        finally:
            with self._lock:
                if read.given_up:
                    raise Abandoned
                self._progress.end(read)


def _explain(error: Exception) -> Condition:
    if isinstance(error, DeviceError):
        return Condition(error.finding, str(error))
    return Condition(Finding.READ_FAILED, f"{type(error).__name__}: {error}")
