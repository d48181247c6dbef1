"""Recording this host, by running the daemon's own sources with a tap on what they read."""

import asyncio
import contextlib
import json
import os
import re
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from nodetally import __version__
from nodetally.api import Node, wire
from nodetally.engine.assembly import attach_sources
from nodetally.engine.engine import Engine
from nodetally.facts.vendors import NEVER, Answer, VendorReport
from nodetally.recordings import tapes
from nodetally.recordings.kernel_lines import KernelLines
from nodetally.recordings.recording import (
    CAPTURE,
    MAX_BYTES,
    Poll,
    RecordedEvent,
    Recording,
)
from nodetally.settings import Settings
from nodetally.sources.source import Publish, Source
from nodetally.sources.workers.source import Surroundings, VendorSource
from nodetally.system.clock import Clock
from nodetally_probes import taps
from nodetally_probes.api import DeviceEvent, Finding, ProbeState, Vendor
from nodetally_probes.taps.files import FileRecorder
from nodetally_probes.vendors import BUILT_IN, all_vendors, masks_in

# One look waits this long for a library that hangs, where a daemon would wait `init_deadline`.
_LOOK_DEADLINES = 6
_WATCH_SECONDS = 0.2
# Tapes get half of a replay's limit. The rest is left to the kernel log and the history.
_MOST_TAPE_BYTES = MAX_BYTES // 2
_IN_NO_CALL = (Finding.TIMED_OUT, Finding.CRASHED, Finding.ASLEEP)


async def capture(settings: Settings, environ: Mapping[str, str], seconds: float) -> Recording:
    """Poll once, and go on for `seconds`. An interrupt ends the capture early, and keeps it."""
    with tempfile.TemporaryDirectory(prefix="nodetally-") as folder:
        return await _Capture(settings, environ, Path(folder)).run(seconds)


def with_daemon(recording: Recording, node: Node, settings: Settings) -> Recording:
    """Add the daemon's answer. Unlike a capture, it has had time to convict a silent library."""
    ours = {poll.vendor: poll.state for poll in recording.polls}
    convictions = (
        Poll(recording.ended, probe.name, probe.state, probe.message)
        for probe in node.probes
        if probe.state in (ProbeState.TIMED_OUT, ProbeState.STUCK)
        and ours.get(probe.name) in (ProbeState.STARTING, ProbeState.SILENT)
    )
    on_probation = (
        f"that the daemon has {device.id} on probation, after a fault"
        for device in node.devices
        if device.has_reason("recovering")
    )
    return replace(
        recording,
        daemon=_without_programs(wire.as_data(node), settings),
        untold=(*recording.untold, *on_probation),
        polls=(*recording.polls, *convictions),
    )


class _Capture:
    """One capture. It is not the state folder's owner, so it stores nothing there."""

    def __init__(self, settings: Settings, environ: Mapping[str, str], folder: Path) -> None:
        self._settings, self._environ, self._folder = settings, environ, folder
        self._polls: list[Poll] = []
        self._events: list[RecordedEvent] = []
        self._last: dict[str, object] = {}
        self._untold: list[str] = []

    async def run(self, seconds: float) -> Recording:
        settings, clock = self._settings, Clock()
        began, (state_before, _) = clock.now(), _state_files(settings.state_folder)
        # A site's programs are not ours to start, and profiling would take the daemon's counters.
        quiet = settings.model_copy(update={"checks": {}, "profiling": False})
        engine = Engine(quiet, self._environ, clock, is_owner=False)
        log = KernelLines(settings)
        with taps.installed(FileRecorder(self._folder / "host", settings.host_root)):
            attach_sources(engine, resident=False, vendor_source=self._vendor_source)
            log.read(began)
            await self._watch(engine, log, seconds)
        log.read(ended := clock.now())
        calls, files = tapes.read_tapes(self._folder)
        state, times = _state_files(settings.state_folder)
        # A replay starts from what was known before the first poll, as the daemon did.
        state |= {name: data for name, data in state_before.items() if name == "state.json"}
        host, node = engine.host, engine.store.node()
        self._untold += _unseen(settings.state_folder, node)
        found = {"node": host.name, "container": host.container} if host else {}
        addresses = [d.pci_address for d in node.devices if d.pci_address] if node else []
        return Recording(
            kind=CAPTURE,
            version=__version__,
            time=clock.wall(),
            began=began,
            ended=ended,
            is_one_look=not seconds,
            untold=(*self._untold, *filter(None, [log.trouble])),
            settings=settings.shareable() | found | {"checks": _without_commands(settings)},
            variables={name: self._environ[name] for name in variables_in(self._environ)},
            kernel_log=None if log.trouble else log.about(addresses),
            state=_without_programs(state, settings),
            state_times=times,
            polls=tuple(self._polls),
            events=tuple(self._events),
            calls=calls,
            files=files,
        )

    async def _watch(self, engine: Engine, log: KernelLines, seconds: float) -> None:
        interrupt, began = asyncio.Event(), time.monotonic()
        for number in (signal.SIGINT, signal.SIGTERM):
            # Only the main thread can set a signal handler.
            with contextlib.suppress(ValueError, RuntimeError):
                asyncio.get_running_loop().add_signal_handler(number, interrupt.set)
        work = asyncio.create_task(engine.run() if seconds else engine.poll())
        patience = max(seconds, _LOOK_DEADLINES * self._settings.deadline)
        while not (await asyncio.wait([work], timeout=_WATCH_SECONDS))[0]:
            log.read(now := time.monotonic())
            is_done = 0 < seconds <= now - began and not self._is_starting(engine.store.node())
            if is_done or now - began >= patience:
                break
            if interrupt.is_set() or tapes.size_of(self._folder) > _MOST_TAPE_BYTES:
                cause = "was interrupted" if interrupt.is_set() else "had reached its largest size"
                self._untold.append(f"what came after {now - began:.0f}s, when it {cause}")
                break
        work.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await work

    @staticmethod
    def _is_starting(node: Node | None) -> bool:
        return node is None or any(probe.state is ProbeState.STARTING for probe in node.probes)

    def _vendor_source(self, vendor: Vendor, around: Surroundings, publish: Publish) -> Source:
        taped = around._replace(tape_folder=str(self._folder))
        return VendorSource(vendor, taped, partial(self._note, vendor.name, publish))

    def _note(self, vendor: str, publish: Publish, *facts: object) -> None:
        now = time.monotonic()
        for fact in facts:
            if isinstance(fact, DeviceEvent):
                self._events.append(RecordedEvent(now, vendor, fact))
            elif isinstance(fact, VendorReport):
                outcomes = _outcomes(vendor, fact)
                poll = Poll(now, vendor, fact.state, fact.message, fact.listing, outcomes)
                if (news := (replace(poll, at=0), fact.taken_at)) != self._last.get(vendor):
                    self._last[vendor] = news
                    self._polls.append(poll)
        publish(*facts)


def _unseen(state_folder: Path, node: Node | None) -> Iterator[str]:
    if os.path.isdir(state_folder) and not os.access(state_folder, os.R_OK):
        yield "the stored faults and cordons: the state folder cannot be read"
    for probe in node.probes if node else ():
        if probe.state is ProbeState.STARTING:
            yield f"{probe.name}'s devices: its library had not opened in time"


def variables_in(environ: Mapping[str, str]) -> list[str]:
    """The names of the variables that bear on the map, among those that are set."""
    read = (name for vendor in all_vendors().values() for name in vendor.quirks.probe_variables)
    return [*masks_in(environ), *(name for name in read if name in environ)]


def _outcomes(vendor: str, report: VendorReport) -> dict[str, Answer]:
    """The answers that a replay cannot rebuild from the calls; for a plug-in, all of them."""
    slots = report.listing.slots if report.listing else ()
    if report.state is not ProbeState.OK:
        return {}
    return {
        # JSON has no infinity, so a slot that was not read gets a time of 0.
        slot: replace(answer, read_at=max(answer.read_at, 0))
        for slot, answer in zip(slots, report.answers, strict=False)
        if vendor not in BUILT_IN
        or answer.read_at == NEVER
        or any(condition.finding in _IN_NO_CALL for condition in answer.report.conditions)
    }


def _without_commands(settings: Settings) -> dict[str, dict[str, float]]:
    return {name: check.model_dump(exclude={"command"}) for name, check in settings.checks.items()}


def _without_programs(data: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """The data without the checks' program paths, which a failed check's message may hold."""
    text = json.dumps(data)
    for check in settings.checks.values():
        if "/" in check.command[0]:
            text = text.replace(json.dumps(check.command[0])[1:-1], "its program")
    return dict(json.loads(text))


def _state_files(folder: Path) -> tuple[dict[str, Any], dict[str, float]]:
    """Each file's content and time. A site may keep other files there, such as a token."""
    contents: dict[str, Any] = {}
    times = {}
    ours = r"(state|events|unclean-in-slurm|(cordon|pause|clear|selftest)-.*)\.json"
    for file in sorted(folder.glob("*.json")) if os.access(folder, os.R_OK) else ():
        if re.fullmatch(ours, file.name):
            contents[file.name] = None
            with contextlib.suppress(OSError, ValueError):
                times[file.name] = file.stat().st_mtime
                contents[file.name] = json.loads(file.read_bytes())
    return contents, times
