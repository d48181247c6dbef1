"""One poll of one vendor, however many workers it takes to get past the bad devices."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

from nodetally.settings import Settings
from nodetally.supervisor.crew import Crew
from nodetally.supervisor.report import Sighting, VendorReport
from nodetally.supervisor.round import Round
from nodetally.supervisor.suspects import Suspects
from nodetally.supervisor.worker import Worker
from nodetally_probes.pci import Function, parse_address
from nodetally_probes.probe import Options
from nodetally_probes.protocol import Poll
from nodetally_probes.report import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    ProbeError,
    ProbeState,
)

_UNEXPLAINED_DEATHS = 3
# After a round in which no device answered, how long the next may go before all are withdrawn.
_BENEFIT_OF_DOUBT_SECONDS = 0.5
_UNREAD = Sighting(DeviceReport(Identity()))
# When every device shows the same finding, it is the library's.
_WHOLE_STATES = {
    Finding.TIMED_OUT: ProbeState.TIMED_OUT,
    Finding.CRASHED: ProbeState.CRASHED,
    Finding.ACCESS_DENIED: ProbeState.ACCESS_DENIED,
}


class Poller:
    """Owns the main worker, and the latest sighting of each slot."""

    def __init__(
        self,
        crew: Crew,
        settings: Settings,
        options: Options,
        publish: Callable[[VendorReport], None],
        rescan: Callable[[], Awaitable[None]],
    ) -> None:
        self._crew = crew
        self._settings = settings
        self._options = options
        self._publish = publish
        self._rescan = rescan
        self._listing = Listing(())
        self._sightings: dict[str, Sighting] = {}
        self._polls = 0
        self._dropped_fields = 0
        self._bus: tuple[Function, ...] = ()
        self._suspects = Suspects(crew, settings)
        self._worker: Worker | None = None
        self.report = VendorReport()
        for seat in crew.strangers():
            if noted := seat.noted():
                self._listing = Listing(noted[0])
                hung = Condition(Finding.TIMED_OUT, "an earlier worker is still stuck on it")
                for slot in noted[1]:
                    self._suspects.add(slot, hung, partial(crew.has_stranger_in, seat))

    @property
    def worker_age(self) -> float | None:
        """How long the main worker has run; None if there is none."""
        return None if self._worker is None else time.monotonic() - self._worker.started_at

    async def poll(self, bus: tuple[Function, ...]) -> None:
        """Poll once, and publish the result."""
        began = time.monotonic()
        self._polls += 1
        try:
            await self._poll(bus)
        except ProbeError as error:
            self.drop_worker()
            self._options = replace(self._options, cautious=error.state in _WHOLE_STATES.values())
            self.announce(error.state, str(error))
        else:
            self.report = replace(self.report, poll_seconds=time.monotonic() - began)
            if self.report.listing and self.report.listing.slots != self._listing.slots:
                # A card just handed to a guest must not be judged against an older bus.
                await self._rescan()
            self._announce_sightings()
            self._suspects.retry_due(self._listing.slots, self._options)

    async def renew(self, bus: tuple[Function, ...]) -> None:
        """Replace a working worker. It serves events until its successor has polled."""
        try:
            successor = await self._open(self._settings.deadline)
        except ProbeError as error:
            # These leave open whether the devices work, and the old worker can still tell.
            unclear = (
                ProbeState.TIMED_OUT,
                ProbeState.CRASHED,
                ProbeState.STUCK,
                ProbeState.FAILED,
            )
            if error.state not in unclear:
                self.drop_worker()
                self.announce(error.state, str(error))
            self._options = replace(self._options, cautious=True)
            return
        old, self._worker, self._bus = self._worker, successor, bus
        try:
            await self.poll(bus)
        finally:
            self._crew.dismiss(old)

    def drop_worker(self) -> None:
        """Dismiss the main worker. The next poll starts another."""
        self._crew.dismiss(self._worker)
        self._worker = None

    async def release(self) -> None:
        """End every process, trials included."""
        self._suspects.stop_trials()
        self.drop_worker()
        await self._crew.dismiss_all()

    def announce(self, state: ProbeState, message: str = "") -> None:
        """Publish a state in which there are no sightings."""
        self._emit(replace(self.report, state=state, message=message, sightings=()))

    async def _open(self, deadline: float) -> Worker:
        cautious = self._options.cautious or bool(self._suspects.conditions())
        return await self._crew.open(replace(self._options, cautious=cautious), deadline)

    async def _poll(self, bus: tuple[Function, ...]) -> None:
        overlap, in_doubt, deaths = True, False, 0
        while True:
            fresh = self._worker is None or self._worker.requests == 1
            if self._worker is None:
                self._worker, self._bus = await self._open(self._settings.init_deadline), bus
            worker = self._worker
            before = self._listing
            current = await self._ask(worker, overlap, in_doubt)
            if current.ended:
                if not fresh and self._needs_second_opinion(current, before):
                    self.drop_worker()
                    continue
                self._absorb(current)
                self._options = replace(self._options, worked_before=True)
                return
            self.drop_worker()
            self._absorb(current)
            culprits = current.culprits()
            self._blame(culprits, current, worker)
            hung = current.timed_out and not current.garbled
            if hung and (not culprits or (current.silent and in_doubt)):
                message = f"no answer within {self._settings.deadline:g}s"
                raise ProbeError(ProbeState.TIMED_OUT, message)
            in_doubt = current.silent
            if not culprits:
                # If several devices were being read, reading one at a time names the culprit.
                overlap = current.killed_from_outside or len(current.in_flight) < 2
                if (deaths := deaths + 1) > _UNEXPLAINED_DEATHS:
                    message = f"the worker keeps dying ({worker.cause_of_death()})"
                    raise ProbeError(ProbeState.CRASHED, message)
            elif self.report.state is ProbeState.OK and self._listing.slots == before.slots:
                # Do not sit on the news while the replacement starts.
                self._announce_sightings()

    async def _ask(self, worker: Worker, overlap: bool, in_doubt: bool) -> Round:
        request = Poll(self._listing.slots, list(self._suspects.conditions()), overlap=overlap)
        alarm = asyncio.get_running_loop().call_later(
            _BENEFIT_OF_DOUBT_SECONDS, self.announce, ProbeState.TIMED_OUT, "no device answers"
        )
        if not in_doubt:
            alarm.cancel()
        try:
            return await worker.ask(request, self._settings.deadline)
        finally:
            alarm.cancel()

    def _needs_second_opinion(self, current: Round, before: Listing) -> bool:
        """Whether the trouble may lie with this process's view of the driver."""
        if current.listing and current.listing.stamp != before.stamp:
            return True
        all_failed = bool(current.answers) and all(s.failed for s in current.answers.values())
        return all_failed and not all(s.failed for s in self._sightings.values())

    def _absorb(self, current: Round) -> None:
        """Keep what a round brought. What it did not reach stays as it was, and ages."""
        if current.listing is None:
            return
        if current.listing.slots != self._listing.slots:
            self._suspects.clear()
            self._sightings = {}
        self._listing = current.listing
        for slot, identity in current.identities.items():
            if self._sightings.get(slot, _UNREAD).report.identity == Identity():
                self._sightings[slot] = Sighting(DeviceReport(identity))
        for slot, sighting in current.answers.items():
            self._dropped_fields += sighting.report.unreadable_fields
            if sighting.failed:
                self._mark_failed(slot, sighting.report.conditions)
            else:
                self._sightings[slot] = sighting

    def _mark_failed(self, slot: str, conditions: tuple[Condition, ...]) -> None:
        identity = self._sightings.get(slot, _UNREAD).report.identity
        if identity == Identity():
            identity = Identity(
                index=self._listing.slots.index(slot), pci_address=parse_address(slot)
            )
        report = DeviceReport(identity, conditions=conditions)
        self._sightings[slot] = Sighting(report, time.monotonic(), failed=True)

    def _blame(self, culprits: list[str], current: Round, worker: Worker) -> None:
        if current.timed_out:
            condition = Condition(Finding.TIMED_OUT, f"waited {self._settings.deadline:g}s")
        else:
            condition = Condition(Finding.CRASHED, worker.cause_of_death())
        for slot in culprits:
            self._suspects.add(slot, condition, worker.is_alive)
            self._mark_failed(slot, (condition,))
        if culprits and current.timed_out and worker.seat:
            worker.seat.note(self._listing.slots, culprits)

    def _announce_sightings(self) -> None:
        slots = self._listing.slots
        for slot, condition in self._suspects.conditions().items():
            if slot in slots:
                self._mark_failed(slot, (condition,))
        sightings = tuple(self._sightings.get(slot, _UNREAD) for slot in slots)
        findings = {s.report.conditions[0].finding if s.failed else None for s in sightings}
        shared = findings.pop() if len(findings) == 1 else None
        if shared in _WHOLE_STATES and (len(slots) > 1 or shared is Finding.ACCESS_DENIED):
            self.announce(_WHOLE_STATES[shared], "on every device")
            return
        report = replace(
            self.report,
            state=ProbeState.OK,
            message="",
            listing=self._listing,
            sightings=sightings,
            bus=self._bus,
            last_success_timestamp=time.time(),
        )
        self._emit(report)

    def _emit(self, report: VendorReport) -> None:
        self.report = replace(
            report,
            taken_at=time.monotonic(),
            polls=self._polls,
            worker_starts=self._crew.starts,
            workers=self._crew.size(),
            discarded=self._dropped_fields + self._crew.garbled_lines,
        )
        self._publish(self.report)
