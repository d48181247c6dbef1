"""One poll of one vendor, however many workers it takes to get past the bad devices."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

from nodetally.settings import Settings
from nodetally.sources.workers.handover import Handover
from nodetally.sources.workers.pool import Pool
from nodetally.sources.workers.report import NEVER, VendorReport
from nodetally.sources.workers.round import Round
from nodetally.sources.workers.suspects import Suspects
from nodetally.sources.workers.table import SlotTable
from nodetally.sources.workers.worker import Worker
from nodetally_probes.api import Condition, Finding, Listing, Options, ProbeError, ProbeState
from nodetally_probes.api.pci import Function
from nodetally_probes.worker.protocol import Poll

# Rounds in one poll that may fail with no device to blame.
_RETRIES = 6
# When this many workers in a row hang before any device has answered, the library is at fault.
_FRUITLESS_WORKERS = 3
# Answers that arrive within this time are published together, so a quick poll is merged once.
_GATHER_SECONDS = 0.25
# When every device shows the same finding, it is the library's.
_WHOLE_STATES = {
    Finding.TIMED_OUT: ProbeState.TIMED_OUT,
    Finding.CRASHED: ProbeState.CRASHED,
    Finding.ACCESS_DENIED: ProbeState.ACCESS_DENIED,
}


class Poller:
    """Turns rounds into reports, and publishes them as the answers come."""

    def __init__(
        self,
        pool: Pool,
        settings: Settings,
        options: Options,
        publish: Callable[[VendorReport], None],
        rescan: Callable[[], Awaitable[None]],
    ) -> None:
        self._pool = pool
        self._settings = settings
        self._publish = publish
        self._rescan = rescan
        self._table = SlotTable()
        self._suspects = Suspects(pool, settings)
        self._polls = 0
        # When the library renumbered its devices; None once a whole poll has been published since.
        self._renumbered_at: float | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.workers = Handover(pool, settings, options, self._suspects)
        self.report = VendorReport()
        stuck = Condition(Finding.TIMED_OUT, "an earlier worker is still stuck on it")
        for lock_file in pool.orphans():
            slots, hung = lock_file.noted() or ((), ())
            # A slot means a device only within its own listing, so one listing is followed.
            if slots and self._table.listing.slots in ((), slots):
                self._table.listing = Listing(slots)
                for slot in set(hung) & set(slots):
                    self._suspects.add(slot, stuck, partial(pool.has_orphan_in, lock_file))

    async def poll(self, bus: tuple[Function, ...], wake: Sequence[str]) -> None:
        """Poll once. The devices at the addresses in `wake` are read even if asleep."""
        began = time.monotonic()
        try:
            skipped = await self._poll(bus, wake)
        except ProbeError as error:
            self._polls += 1
            self.workers.after_failure(error.state)
            self.announce(error.state, str(error))
            return
        self._polls += 1
        self.workers.after_success(skipped)
        self.report = replace(self.report, poll_seconds=time.monotonic() - began)
        if self._renumbered_at is not None:
            # The list may have shrunk because a card went to a guest. Only a new scan shows that.
            await self._rescan()
        self._renumbered_at = None
        self._announce_answers()
        self._suspects.retry_due(self._table.listing.slots, self.workers.options)

    async def release(self) -> None:
        """End every process, trials included."""
        self._suspects.stop_trials()
        await self.workers.release()

    def announce(
        self, state: ProbeState, message: str = "", bus: tuple[Function, ...] = ()
    ) -> None:
        """Publish a state in which there are no answers."""
        self._table.expire()
        # A failure keeps the last listing, for its versions; an empty answer replaces it.
        listing = None if state is ProbeState.OK else self.report.listing
        report = replace(self.report, state=state, message=message, listing=listing, bus=bus)
        self._emit(replace(report, answers=(), taken_at=time.monotonic()))

    async def _poll(self, bus: tuple[Function, ...], wake: Sequence[str]) -> bool:
        """Run rounds until one is complete. Returns whether a suspect went unread."""
        self.workers.hand_over()
        rounds, retries, fruitless, serial = 0, 0, 0, False
        while True:
            worker = await self._main_worker(bus)
            skip, stamp = list(self._suspects.conditions()), self._table.listing.stamp
            was_readable = not all(answer.failed for answer in self._table.answers)
            round = await self._ask(worker, skip, serial, wake)
            complete = round.outcome == "complete" and round.listing is not None
            if round.outcome == "renumbered":
                self._forget_slots()
            elif complete and worker.rounds > 1 and _is_doubtful(round, stamp, was_readable):
                complete = False
            else:
                self._absorb(round, worker)
            if complete and not self._table.unread:
                return bool(skip or round.hung)
            if not complete:
                self.workers.retire_main()

            blamed = bool(round.hung) or self._blame_for_death(round, worker, serial)
            serial = not blamed and round.outcome in ("blocked", "silent", "crashed")
            fruitless = fruitless + 1 if round.outcome == "blocked" and not round.answers else 0
            # Each device is blamed once, unless renumberings keep wiping the blame.
            rounds += 1
            retries += not blamed or rounds > 2 * len(self._table.listing.slots)
            in_library = round.outcome == "blocked" and not (round.hung or round.in_flight)
            if in_library or fruitless >= _FRUITLESS_WORKERS or retries > _RETRIES:
                raise self._give_up(round, worker)
            if blamed or round.answers:
                self._announce_progress(round)

    async def _main_worker(self, bus: tuple[Function, ...]) -> Worker:
        """A crash waits for the next worker to confirm the numbering, but one deadline at most."""

        def give_up_waiting() -> None:
            if self.report.state is ProbeState.OK and self._suspects.conditions():
                self._mark_suspects({})
                self._announce_progress(Round())

        timer = asyncio.get_running_loop().call_later(self._settings.deadline, give_up_waiting)
        try:
            return await self.workers.main(bus)
        finally:
            timer.cancel()

    async def _ask(
        self, worker: Worker, skip: list[str], serial: bool, wake: Sequence[str]
    ) -> Round:
        deadline = self._settings.deadline
        repeat_after = min(self._settings.interval, deadline / 3)
        request = Poll(self._table.listing.slots, skip, None, deadline, repeat_after, serial, wake)

        def publish(round: Round) -> None:
            self._timer = None
            if round.outcome is None:
                self._absorb(round, worker)
                self._announce_progress(round)

        def publish_soon(round: Round) -> None:
            if self._timer is None and (round.answers or round.hung):
                self._timer = asyncio.get_running_loop().call_later(_GATHER_SECONDS, publish, round)

        try:
            return await worker.ask(request, Round(publish_soon), deadline)
        finally:
            if self._timer:
                self._timer.cancel()
                self._timer = None

    def _absorb(self, round: Round, worker: Worker) -> None:
        if self._table.is_renumbered_in(round):
            self._forget_slots()
        self._table.update(round)
        condition = Condition(Finding.TIMED_OUT, f"waited {self._settings.deadline:g}s")
        for slot in round.hung.keys() - self._suspects.conditions().keys():
            self._suspects.add(slot, condition, partial(worker.is_inside, slot))
        if round.listing is not None:
            # A suspect's fault is as fresh as the listing that still shows its slot.
            self._mark_suspects(round.hung)

    def _mark_suspects(self, hung_at: Mapping[str, float]) -> None:
        for slot, found in self._suspects.conditions().items():
            self._table.mark_failed(slot, [found], hung_at.get(slot, self._table.listed_at))

    def _forget_slots(self) -> None:
        self._suspects.clear()
        self._table.clear()
        if self._renumbered_at is None and self.report.listing:
            self._renumbered_at = time.monotonic()

    def _blame_for_death(self, round: Round, worker: Worker, serial: bool) -> bool:
        """Blame the one device that a worker was inside when it crashed or fell silent."""
        if round.outcome == "crashed":
            condition = Condition(Finding.CRASHED, worker.cause_of_death())
        elif round.outcome == "silent" and serial:
            # The first silence may be a frozen process. A second is a call that stops all threads.
            condition = Condition(Finding.TIMED_OUT, f"waited {self._settings.deadline:g}s")
        else:
            return False
        if round.garbled or len(round.in_flight) != 1 or worker.stuck_on != round.in_flight:
            return False
        (slot,) = round.in_flight
        self._suspects.add(slot, condition, worker.is_alive)
        # The list may have shifted under a worker that crashed, so the next one must confirm it.
        # A hang has used up its deadline, and cannot wait for that.
        if round.outcome == "silent":
            self._table.mark_failed(slot, [condition], time.monotonic())
        return True

    def _give_up(self, round: Round, worker: Worker) -> ProbeError:
        if round.outcome in ("blocked", "silent"):
            return ProbeError(
                ProbeState.TIMED_OUT, f"no answer within {self._settings.deadline:g}s"
            )
        if round.outcome in ("crashed", "killed"):
            message = f"the worker keeps dying ({worker.cause_of_death()})"
            return ProbeError(ProbeState.CRASHED, message)
        if round.garbled:
            return ProbeError(ProbeState.FAILED, "the worker's answers cannot be understood")
        return ProbeError(ProbeState.FAILED, "its list of devices keeps changing")

    def _announce_progress(self, round: Round) -> None:
        """Publish what is known in mid-poll, if that cannot mislead."""
        if self.report.state is ProbeState.STARTING:
            read = tuple(s for s in self._table.answers if s.read_at != NEVER)
            self._emit(replace(self.report, listing=self._table.listing, answers=read))
        elif self.report.state is ProbeState.OK and self._is_presentable(round):
            self._announce_answers()

    def _is_presentable(self, round: Round) -> bool:
        """After a renumbering, an unread slot may be any card, so the old report stays a while."""
        if self._renumbered_at is None:
            return not self._table.unread
        waited = time.monotonic() >= self._renumbered_at + self._settings.deadline
        return waited and self._table.unread <= round.overtaken

    def _announce_answers(self) -> None:
        table = self._table
        answers = table.answers
        findings = {s.report.conditions[0].finding if s.failed else None for s in answers}
        shared = findings.pop() if len(findings) == 1 else None
        if shared in _WHOLE_STATES and (len(answers) > 1 or shared is Finding.ACCESS_DENIED):
            self.announce(_WHOLE_STATES[shared], "on every device")
            return
        taken_at = max([table.listed_at, *(answer.read_at for answer in answers)])
        report = replace(
            self.report,
            state=ProbeState.OK,
            message="",
            listing=table.listing,
            answers=answers,
            bus=self.workers.bus,
            taken_at=taken_at,
            last_success_timestamp=time.time() - (time.monotonic() - taken_at),
        )
        self._emit(report)

    def _emit(self, report: VendorReport) -> None:
        self.report = replace(
            report,
            polls=self._polls,
            worker_starts=self._pool.starts,
            workers=self._pool.size(),
            discarded=self._table.dropped_fields + self._pool.garbled_lines,
        )
        self._publish(self.report)


def _is_doubtful(round: Round, stamp: str, was_readable: bool) -> bool:
    """Whether a new process should look: the driver was replaced, or all devices fail at once."""
    all_failed = bool(round.answers) and all(s.failed for s in round.answers.values())
    replaced = round.listing is not None and round.listing.stamp != stamp
    return replaced or (all_failed and was_readable)
