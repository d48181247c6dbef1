"""When one vendor is polled: on the interval, after a failure, or when its hardware appears."""

import asyncio
import time
from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

from nodetally.api import Device, Health, Node
from nodetally.facts.host import HostFacts
from nodetally.facts.vendors import FOR_A_REPAIR, VendorReport
from nodetally.settings import Settings
from nodetally.sources.host.source import HostSource
from nodetally.sources.marks import MarkSource
from nodetally.sources.source import Publish
from nodetally.sources.workers.backoff import Backoff
from nodetally.sources.workers.poller import Poller
from nodetally.sources.workers.pool import Pool
from nodetally.system.clock import Clock
from nodetally_probes.api import Options, ProbeState, Vendor
from nodetally_probes.api.pci import Function

# Workers are replaced regularly: libraries leak, and some notice changes only as they are opened.
_WORKER_LIFETIME_INTERVALS = 720
_MIN_WORKER_LIFETIME_SECONDS = 30
_IDLE_RETRY_INTERVALS = 12
# A library that cannot be opened costs the whole node, and nothing announces its repair.
_LIBRARY_RETRY_INTERVALS = 3
# Reasons that a library may not revise until it is opened anew.
_NEED_REOPENING = (
    "missing",
    "not_listed",
    "lost",
    "read_failed",
    "reset_required",
    "access_denied",
)


class Surroundings(NamedTuple):
    """What decides when, and whether, a vendor is polled."""

    settings: Settings
    clock: Clock
    host: HostSource
    marks: MarkSource
    # The node as merged now; None until the host has been scanned.
    node: Callable[[], Node | None]
    # False for a command that probes once by itself.
    resident: bool
    # For a capture: where the workers write down what they call and read.
    tape_folder: str | None = None


class VendorSource:
    """Keeps one vendor's report current, and lets go of its driver during a pause."""

    def __init__(self, vendor: Vendor, surroundings: Surroundings, publish: Publish) -> None:
        self._vendor = vendor
        self._settings, self._clock, self._host, self._marks, self._node = surroundings[:5]
        self._resident, self._tape_folder = surroundings.resident, surroundings.tape_folder
        self._publish = publish
        self._wake = asyncio.Event()
        self._renewals = Backoff(self._settings.interval)
        self._host.watch_cards(vendor.name, self._look_again)
        self._marks.watch(self._on_new_marks)
        self._pool = Pool(vendor.name, self._settings, publish, self._resident)
        publish(VendorReport())

    @cached_property
    def _poller(self) -> Poller:
        """The poller. It is made on first use, since it needs the host's facts."""
        settings = self._settings
        options = Options(
            vendor=self._vendor.name,
            container=self._facts.container,
            host_root=str(settings.host_root),
            settings=settings.probes.get(self._vendor.name, {}),
            sensors=settings.sensors,
            processes=settings.processes,
            events=bool(self._resident or self._tape_folder) and settings.keep_open,
            simulated=settings.demo,
            profiling=settings.profiling,
            fresh_polls=int(settings.max_age / settings.interval),
            copy_device_files=settings.copy_device_files,
            tape_folder=self._tape_folder,
        )
        return Poller(self._pool, settings, options, self._publish, self._host.poll, self._wake.set)

    async def poll(self) -> None:
        """Poll once, and leave no worker behind."""
        if not self._host.scanned.is_set():
            await self._host.poll()
        if self._marks.pause_left():
            self._publish(VendorReport(ProbeState.PAUSED, self._pause_message()))
        elif self._host.scanned.is_set():
            try:
                # A trial confirms a crash at once. A command has no time to confirm a hang.
                if await self._ask() and await self._poller.try_crashed():
                    await self._ask()
            finally:
                await self._poller.release()

    async def run(self) -> None:
        """Poll, or sit out a pause, until cancelled."""
        await self._host.scanned.wait()
        while True:
            paused = self._marks.pause_left() > 0
            async with asyncio.TaskGroup() as tasks:
                work = tasks.create_task(self._let_go() if paused else self._keep_polling())
                await self._marks.until_paused_is(not paused)
                work.cancel()

    async def _keep_polling(self) -> None:
        poller, interval = self._poller, self._settings.interval
        if poller.reporter.report.state is ProbeState.PAUSED:
            poller.reporter.announce(ProbeState.STARTING)
        failures = Backoff(interval, _LIBRARY_RETRY_INTERVALS)
        try:
            while True:
                began = self._clock.now()
                self._wake.clear()
                if await self._ask():
                    poller.start_trial()
                self._renew_worker_if_due()
                if self._has_no_hardware():
                    await self._idle()
                    continue
                state = poller.reporter.report.state
                if poller.blame.is_undecided and state in (ProbeState.OK, ProbeState.SILENT):
                    due_at = began + poller.patience
                elif state is ProbeState.OK:
                    failures.reset()
                    due_at = began + interval
                else:
                    due_at = failures.failed(self._clock.now())
                await self._clock.sleep(due_at - self._clock.now(), self._wake)
        finally:
            await poller.release()

    async def _let_go(self) -> None:
        """Release the driver. The state becomes `paused` only once no worker is left."""
        await self._poller.release()
        stuck_at = self._clock.now() + self._settings.grace
        while lingering := await self._pool.survey():
            # The cards that work must not become faulty because a repair was tried on another.
            is_stuck = self._clock.now() >= stuck_at and self._marks.is_paused_by_a_person
            state = ProbeState.STUCK if is_stuck else ProbeState.SILENT
            self._poller.reporter.announce(state, f"{lingering} worker(s) cannot be killed")
            await self._clock.sleep(min(self._settings.interval, 1))
        self._poller.reporter.announce(ProbeState.PAUSED, self._pause_message())

    def _pause_message(self) -> str:
        return "" if self._marks.is_paused_by_a_person else FOR_A_REPAIR

    def _on_new_marks(self) -> None:
        if self._devices_with_reasons():
            self._look_again()

    def _look_again(self) -> None:
        """Retry at once. The bus has changed or a person has acted, which may mean a repair."""
        self._renewals.reset()
        for suspect in self._poller.blame.suspects.values():
            suspect.trials.reset()
        self._wake.set()

    async def _ask(self) -> bool:
        """Returns whether a poll has run to its end."""
        if state := self._state_without_asking():
            await self._poller.release()
            self._poller.reporter.announce(state, bus=self._cards)
            return False
        # A device with a fault is read even if it is asleep, so that the fault can clear.
        faulty = [
            device.pci_address
            for device in self._devices_with_reasons()
            if device.pci_address
            and device.health is not Health.HEALTHY
            and not device.has_reason("starting", "paused", "let_go", "stale")
        ]
        return await self._poller.poll(self._cards, wake=faulty)

    def _state_without_asking(self) -> ProbeState | None:
        """A probe that reads sysfs needs no worker if the bus has no card for it."""
        vendor = self._vendor
        if vendor.has_library or not all(map(vendor.is_passed_through, self._cards)):
            return None
        if self._facts.bus_readable:
            return ProbeState.OK
        return None if vendor.quirks.found_without_bus else ProbeState.NO_HARDWARE

    def _renew_worker_if_due(self) -> None:
        workers, interval, now = self._poller.workers, self._settings.interval, time.monotonic()
        if not self._settings.keep_open:
            workers.retire_main()
        if (main := workers.main) is None:
            return
        lifetime = max(_WORKER_LIFETIME_INTERVALS * interval, _MIN_WORKER_LIFETIME_SECONDS)
        needs_reopening = any(
            device.has_reason(*_NEED_REOPENING) and not device.has_reason("excluded")
            for device in self._devices_with_reasons()
        )
        # Whatever kept a trial from being held may be a failure that the open library hides.
        needs_reopening |= any(s.was_tried is False for s in self._poller.blame.suspects.values())
        is_outdated = now > main.started_at + lifetime or self._cards != workers.bus
        is_stuck = workers.must_leave(main)
        if not (is_outdated or needs_reopening or is_stuck):
            self._renewals.reset()
        elif now >= self._renewals.due_at or (is_stuck and not workers.setback):
            workers.renew(self._cards).add_done_callback(lambda _: self._wake.set())
            self._renewals.failed(now)

    async def _idle(self) -> None:
        await self._poller.release()
        # A change on the bus wakes this loop. But the bus does not show a card that a container is
        # given later, or a card that is on no bus, so the library is also asked from time to time.
        if self._cards or (self._vendor.has_library and not self._facts.bus_is_complete):
            await self._clock.sleep(_IDLE_RETRY_INTERVALS * self._settings.interval, self._wake)
        else:
            await self._wake.wait()

    @property
    def _facts(self) -> HostFacts:
        assert self._host.facts is not None
        return self._host.facts

    @property
    def _cards(self) -> tuple[Function, ...]:
        return self._facts.cards.get(self._vendor.name, ())

    def _devices_with_reasons(self) -> list[Device]:
        devices = node.devices if (node := self._node()) else ()
        return [d for d in devices if d.reasons and d.probe == self._vendor.name]

    def _has_no_hardware(self) -> bool:
        probes = node.probes if (node := self._node()) else ()
        return any(
            p.name == self._vendor.name and p.state is ProbeState.NO_HARDWARE for p in probes
        )
