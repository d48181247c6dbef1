"""One poll of one vendor, however many workers it takes to get past the bad devices."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Literal

from nodetally.facts.vendors import VendorReport
from nodetally.settings import Settings
from nodetally.sources.workers.blame import Blame, Outage
from nodetally.sources.workers.handover import UNCLEAR, Handover, has_time_for_trial
from nodetally.sources.workers.pool import Pool
from nodetally.sources.workers.reporter import Reporter
from nodetally.sources.workers.table import SlotTable
from nodetally.sources.workers.trials import Trials
from nodetally.sources.workers.worker import Worker
from nodetally_probes.api import Condition, Finding, Identity, Options, ProbeError, ProbeState
from nodetally_probes.api.pci import Function
from nodetally_probes.worker.protocol import Answered, Done, Listed, Renumbered, Request

# Devices are read one after another, so that a hang or a crash has one suspect. But a read that has
# taken this long does not keep the next device waiting.
_HEAD_START_SECONDS = 0.2
# How many workers one poll may lose in each of these states. Any other state ends the poll at once.
_ATTEMPTS = {ProbeState.NO_WORKER: 6, ProbeState.SILENT: 6, ProbeState.CRASHED: 2}
# After these states, the next worker touches no device until it is asked to.
_CAUTIONS = (ProbeState.SILENT, ProbeState.TIMED_OUT, ProbeState.CRASHED, ProbeState.ACCESS_DENIED)
_THAW_SECONDS = 0.1
_STILL_STUCK = Condition(Finding.TIMED_OUT, "an earlier worker is still stuck on it")


class Poller:
    """Asks the main worker for each device, and passes the results to `SlotTable` and `Blame`."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        options: Options,
        publish: Callable[[VendorReport], None],
        rescan: Callable[[], Awaitable[None]],
        poll_again: Callable[[], None],
    ) -> None:
        """`poll_again` is called when a trial ends, because the next poll acts on its result."""
        self._pool, self._settings, self._options, self._rescan = pool, settings, options, rescan
        self._table = SlotTable()
        self._reads: dict[str, asyncio.Task[None]] = {}
        self._wake: Collection[str] = ()
        # When the library renumbered its devices; infinite again once a whole poll has ended.
        self._renumbered_at = math.inf
        # How soon the other devices are read again while one stalls, or is a suspect.
        self.patience = min(settings.interval, settings.deadline / 3)
        self.blame = Blame(settings)
        pool.on_return = self.blame.returned
        self.reporter = Reporter(self._table, self.blame, pool, publish)
        self.workers = Handover(pool, settings, self._worker_options, self._note_loss)
        self._trials = Trials(pool, self.blame, self._worker_options, poll_again)

    async def poll(self, bus: tuple[Function, ...], wake: Collection[str]) -> bool:
        """Poll once, and return whether that ran to its end.

        The devices at the addresses in `wake` are read even if asleep.
        """
        began, self._wake = time.monotonic(), wake
        losses: Counter[ProbeState] = Counter()
        while True:
            try:
                worker = await self.workers.usable_main(bus)
            except ProbeError as error:
                losses[error.state] += 1
                if losses[error.state] >= _ATTEMPTS.get(error.state, 1):
                    await self._give_up(error)
                    return False
                continue
            if worker and await self._read_all(worker):
                await self._finish(began)
                return True
            # After a crash, the next worker must first confirm that the slots have not shifted.
            if worker is None or worker.is_blocked:
                await self._publish()
                if self.blame.outage:
                    return False

    async def try_crashed(self) -> bool:
        """Try the devices that have crashed, now. Returns whether there were any."""
        crashed = [slot for slot, suspect in self.blame.suspects.items() if suspect.has_crashed]
        for slot in crashed:
            await self._trials.hold(slot, self._table.listing.slots)
        return bool(crashed)

    def start_trial(self) -> None:
        """Start the next trial. If a suspect cannot be tried, its hung call counts as a failure."""
        slots, main, setback = self._table.listing.slots, self.workers.main, self.workers.setback
        stuck = self._pool.occupied(slots, for_good=has_time_for_trial(self._settings))
        if main and setback and setback.state is not ProbeState.NO_WORKER:
            stuck |= {slot for slot in main.hung if slot}
        for slot in stuck & self.blame.suspects.keys():
            self.blame.still_fails(slot, time.monotonic())
        self._trials.start_next(slots)

    async def release(self) -> None:
        """End every worker process, and forget all blame."""
        self._stop_reading()
        self.blame.forget()
        await self.workers.release()

    def _worker_options(self) -> Options:
        is_shaken = self.workers.setback or self.reporter.report.state in _CAUTIONS
        return replace(self._options, cautious=bool(is_shaken or self.blame.suspects))

    async def _read_all(self, worker: Worker) -> bool:
        """Returns whether each device has answered or is a suspect, and the worker is sound."""
        was_readable = not all(answer.failed for answer in self._table.answers)
        if not await self._list(worker):
            return False
        if worker.listens and not worker.polls:
            # Every device is listened to before any is read, which takes far longer.
            await self._start_each(worker, "identify")
        reads = await self._start_each(worker, "read")
        while reads and (await asyncio.wait(reads, timeout=self.patience))[1]:
            # After a renumbering, the report waits at most one deadline for a device that hangs.
            has_waited = time.monotonic() >= self._renumbered_at + self._settings.deadline
            if has_waited and self._table.unread <= {*worker.overtaken, *self.blame.suspects}:
                self.reporter.publish(with_gaps=True)
            # Reading the other devices again keeps them fresh, and finds a second fault in time.
            await self._start_each(worker, "read")
        if not await self._ask_library(worker, Request("recount")):
            return False
        worker.polls += 1
        if worker.polls > 1 and was_readable and all(a.failed for a in self._table.answers):
            # When all devices fail at once, a new process may find that the fault is the driver's.
            self._table.expire()
            self.workers.retire_main()
        return self._table.unread <= self.blame.suspects.keys()

    async def _list(self, worker: Worker) -> bool:
        table, began = self._table, time.monotonic()
        if not isinstance(reply := await self._ask_library(worker, Request("list")), Listed):
            return False
        listing, before = reply.listing, table.listing
        if before.slots and listing.slots != before.slots:
            self._forget_slots()
        if worker.polls and (listing.slots, listing.stamp) != (before.slots, before.stamp):
            # Only a new process can follow a driver that was replaced.
            self.workers.retire_main()
            return False
        worker.slots = listing.slots
        table.listing, table.listed_at, table.bus = listing, began, self.workers.bus
        self.blame.listed(listing.slots)
        for slot in self._pool.occupied(listing.slots) - self._reads.keys():
            self.blame.failed(slot, _STILL_STUCK, began, others_answer=True)
        return True

    async def _ask_library(self, worker: Worker, request: Request) -> Listed | Done | None:
        match await worker.ask(request):
            case Listed() | Done() as reply:
                return reply
            case Renumbered():
                self._renumbered(worker)
            case Condition(detail=detail):
                self.blame.library_hung(Outage(ProbeState.TIMED_OUT, detail), time.monotonic())
        return None

    async def _start_each(
        self, worker: Worker, action: Literal["identify", "read"]
    ) -> list[asyncio.Task[None]]:
        """Start a request for each device that is free. Returns the requests still under way."""
        for slot in self._table.listing.slots:
            if worker.is_usable and slot not in self._reads and slot not in self.blame.suspects:
                # If the slots had shifted, this request could reach a suspect by mistake.
                recount = bool(self.blame.suspects or self._reads)
                # A device that sleeps could not show that the library answers.
                wake = (
                    self.blame.is_undecided or self._table.identity(slot).pci_address in self._wake
                )
                task = asyncio.create_task(self._ask(worker, Request(action, slot, recount, wake)))
                self._reads[slot] = task
                task.add_done_callback(partial(self._reads.pop, slot))
                await asyncio.wait([task], timeout=_HEAD_START_SECONDS)
        return list(self._reads.values())

    async def _ask(self, worker: Worker, request: Request) -> None:
        slot, began = request.slot or "", time.monotonic()

        def identified(identity: Identity) -> None:
            if identity.contradicts(self._table.identities.get(slot)):
                self._renumbered(worker)
            else:
                self._table.identities[slot] = identity

        match await worker.ask(request, on_identity=identified):
            case Answered() as reply:
                self._table.record(reply, began)
                if not reply.is_asleep:
                    self.blame.answered(slot, time.monotonic())
                if self._renumbered_at == math.inf:
                    self.reporter.publish_soon()
            case Renumbered():
                self._renumbered(worker)
            case Condition() as condition:
                self.blame.failed(slot, condition, time.monotonic(), others_answer=worker.is_usable)
                if condition.finding is Finding.CRASHED:
                    self.reporter.hold_back()
                else:
                    await self._pool.survey()
                    self.reporter.publish_soon()

    def _renumbered(self, worker: Worker) -> None:
        worker.give_up(ProbeError(ProbeState.SILENT, "its list of devices keeps changing"))
        self._forget_slots()

    def _forget_slots(self) -> None:
        self._stop_reading()
        self.blame.forget_slots()
        self._table.clear()
        for worker in self._pool.workers():
            worker.slots = ()
        self._renumbered_at = min(self._renumbered_at, time.monotonic())

    def _stop_reading(self) -> None:
        self.reporter.hold_back()
        self._trials.cancel()
        for task in self._reads.values():
            task.cancel()

    async def _finish(self, began: float) -> None:
        self._options = replace(self._options, worked_before=True)
        self.blame.polled()
        self.workers.after_success()
        self.reporter.polls += 1
        self.reporter.poll_seconds = time.monotonic() - began
        if self._renumbered_at < math.inf:
            # The list may have shrunk because a card went to a guest. Only a new scan shows that.
            await self._rescan()
        self._renumbered_at = math.inf
        await self._publish()
        if self.blame.suspects:
            await self._pool.survey()

    async def _publish(self) -> None:
        if self.blame.is_library_overdue(time.monotonic()):
            # If the time ran out only because the daemon was frozen, the hung
            # call's reply is about to arrive.
            await asyncio.sleep(_THAW_SECONDS)
            self.blame.review(time.monotonic())
        self.reporter.publish()

    def _note_loss(self, error: ProbeError) -> None:
        if error.state is ProbeState.NO_WORKER:
            self.blame.interrupted(time.monotonic())
            self.reporter.warn(f"the daemon has lost a worker process: {error}")

    async def _give_up(self, error: ProbeError) -> None:
        self.reporter.polls += 1
        if error.state not in UNCLEAR:
            # A driver that is gone or replaced is not held open for the sake of its events.
            self._stop_reading()
            self.blame.forget()
            self.workers.dismiss_all()
        outage, now = Outage(error.state, str(error)), time.monotonic()
        if error.state in (ProbeState.STUCK, ProbeState.TIMED_OUT):
            # A library that is slow to open has had its grace already.
            had_grace = error.state is ProbeState.TIMED_OUT
            self.blame.library_hung(outage, now - self._settings.grace if had_grace else now)
            await self._publish()
        elif error.state is not ProbeState.NO_WORKER or not self.blame.is_library_convicted:
            self.reporter.announce(*outage)
