"""Judging a recording with the daemon's own engine, on a clock and a host that are made from it."""

import asyncio
import json
import os
import tempfile
from collections import deque
from collections.abc import Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from nodetally.api import KernelLogStatus, Node
from nodetally.engine.assembly import attach_sources
from nodetally.engine.engine import Engine
from nodetally.facts.vendors import VendorReport
from nodetally.recordings import probes
from nodetally.recordings.capture import variables_in
from nodetally.recordings.recording import (
    REPLAYED_SETTINGS,
    LogLine,
    Poll,
    RecordedEvent,
    Recording,
    Sighting,
)
from nodetally.recordings.tree import Tree, file_name
from nodetally.settings import Settings
from nodetally.sources.kernel_log.kmsg import LogRecord
from nodetally.sources.kernel_log.source import KernelLogSource
from nodetally.sources.source import Publish, Source
from nodetally.sources.workers.source import Surroundings
from nodetally.system.clock import Clock
from nodetally.verdicts import judged
from nodetally_probes.api import Options, ProbeState, Vendor

_Timed = TypeVar("_Timed", Sighting, LogLine, RecordedEvent)
# Each path is a file to make and each poll is a merge to run, so these limits bound
# a replay's time.
_MOST_PATHS, _MOST_POLLS = 200_000, 50_000


class Replayed(NamedTuple):
    """The node as it was when the recording ended."""

    node: Node
    untold: tuple[str, ...]


def replay(recording: Recording, overrides: Mapping[str, Any] = {}) -> Replayed:
    """`overrides` beat the recorded settings. Raises ValueError, which names the cause."""
    paths = sum(1 + (len(s.value or ()) if s.sight == "names" else 0) for s in recording.files)
    if paths + len(recording.state) > _MOST_PATHS or len(recording.polls) > _MOST_POLLS:
        raise ValueError(f"it has over {_MOST_PATHS:,} paths or {_MOST_POLLS:,} polls")
    with tempfile.TemporaryDirectory(prefix="nodetally-") as folder:
        try:
            return asyncio.run(_Replay(recording, overrides, Path(folder).resolve()).run())
        except Exception as error:  # The isolation boundary: a recording may hold anything.
            raise ValueError(f"it is damaged: {error!r}".replace(folder, "")) from None


class _Clock(Clock):
    """A clock that jumps between the recording's moments. Its timers still run in real time."""

    def __init__(self, recording: Recording) -> None:
        self.at, self._ended = recording.began, recording.ended
        self._time = recording.time or datetime.now(UTC)

    def now(self) -> float:
        return self.at

    def uptime(self) -> float:
        return self.at

    def wall(self) -> datetime:
        return self._time - timedelta(seconds=self._ended - self.at)


class _Told:
    """A source that finds nothing out by itself, as the replay publishes for it."""

    def __init__(self, publish: Publish) -> None:
        self.publish = publish

    async def poll(self) -> None:
        pass

    run = poll


class _Replay:
    def __init__(self, recording: Recording, overrides: Mapping[str, Any], folder: Path) -> None:
        self._recording, self._folder, self._untold = recording, folder, [*recording.untold]
        (root := folder / "root").mkdir()
        self._tree, self._clock = Tree(root), _Clock(recording)
        self._settings = self._settings_of(overrides)
        self._vendors: dict[str, Publish] = {}
        self._files, self._events = deque(recording.files), deque(recording.events)
        self._lines = deque(recording.kernel_log or ())

    async def run(self) -> Replayed:
        recording, settings = self._recording, self._settings
        self._write_state()
        variables = {name: recording.variables[name] for name in variables_in(recording.variables)}
        engine = Engine(
            settings, variables, self._clock, is_owner=False, is_one_look=recording.is_one_look
        )
        attach_sources(engine, resident=False, vendor_source=self._vendor_source)
        told = engine.attach("kernel log", _Told)
        log = KernelLogSource(settings, self._clock, asyncio.Event(), told.publish)
        polls = [poll for poll in recording.polls if poll.state is not ProbeState.STARTING]
        async with probes.started(recording) as vendors:
            for poll in (*polls, None):
                self._clock.at = poll.at if poll else recording.ended
                for sighting in self._due(self._files):
                    self._tree.show(sighting)
                await engine.poll()
                self._tell(log)
                if poll and poll.vendor in self._vendors and engine.host:
                    report = await vendors.report(poll, self._options(poll))
                    bus = engine.host.cards.get(poll.vendor, ())
                    self._vendors[poll.vendor](replace(report, bus=bus))
                # Events are merged on the loop's next turn.
                await asyncio.sleep(0)
        for name in sorted({p.vendor for p in polls if p.listing} - self._vendors.keys()):
            self._untold.append(f"the devices of {name}, whose plug-in is not installed here")
        node = engine.store.node()
        assert node is not None
        return Replayed(self._without_our_traces(node), tuple(self._untold))

    def _vendor_source(self, vendor: Vendor, _: Surroundings, publish: Publish) -> Source:
        is_recorded = any(poll.vendor == vendor.name for poll in self._recording.polls)
        publish(VendorReport(ProbeState.STARTING if is_recorded else ProbeState.NO_HARDWARE))
        self._vendors[vendor.name] = publish
        return _Told(publish)

    def _due(self, waiting: deque[_Timed]) -> Iterator[_Timed]:
        while waiting and waiting[0].at <= self._clock.at:
            yield waiting.popleft()

    def _tell(self, log: KernelLogSource) -> None:
        """Pass on what the kernel and the libraries have said since the last poll."""
        lines = list(self._due(self._lines))
        for is_backlog in (True, False):
            some = (line for line in lines if (line.at <= self._recording.began) is is_backlog)
            records = [LogRecord(line.sequence, line.uptime, True, line.message) for line in some]
            log.take_recorded(records, is_backlog=is_backlog)
        for announcement in self._due(self._events):
            if publish := self._vendors.get(announcement.vendor):
                publish(announcement.event)

    def _options(self, poll: Poll) -> Options:
        settings = self._settings
        return Options(
            vendor=poll.vendor,
            container=bool(settings.container),
            host_root=str(settings.host_root),
            sensors=settings.sensors,
            processes=settings.processes,
            events=False,
            simulated=settings.demo,
        )

    def _settings_of(self, overrides: Mapping[str, Any]) -> Settings:
        given = {**self._recording.settings, **overrides}
        chosen = {name: given[name] for name in REPLAYED_SETTINGS if name in given}
        # A check is kept by name, so that its stored result stands. No command is ever started.
        chosen["checks"] = {name: {"command": [os.devnull]} for name in given.get("checks", ())}
        # The clock stands still, so a deadline can only pass because this machine is busy.
        fixed = {"max_age": 86400, "kernel_log": False, "deadline": 60}
        fixed_paths = {"host_root": str(self._tree.root), "state_dir": str(self._folder / "state")}
        while True:
            try:
                return Settings.model_validate(chosen | fixed | fixed_paths)
            except ValidationError as error:
                # The invalid setting may name a plug-in, or a code of a later release.
                name = str(error.errors()[0]["loc"][0])
                self._untold.append(
                    f"what follows from the setting {name}, which is not valid here"
                )
                del chosen[name]

    def _write_state(self) -> None:
        (folder := self._settings.state_folder).mkdir(parents=True)
        for name, data in self._recording.state.items():
            (file := folder / file_name(name)).write_text(json.dumps(data))
            os.utime(file, (written := self._recording.state_times.get(name, 0), written))

    def _without_our_traces(self, node: Node) -> Node:
        """Drop the warnings and statuses that come from the replay, and not from the host."""
        hosts = (warning for warning in node.warnings if str(self._tree.root) not in warning)
        warnings = tuple(warning.replace(f"{self._folder}/", "") for warning in hosts)
        log = KernelLogStatus() if self._recording.kernel_log is None else node.kernel_log
        # That a recording is silent about a vendor does not show that the host has no such card.
        asked = {poll.vendor for poll in self._recording.polls}
        known = tuple(probe for probe in node.probes if probe.name in asked)
        return judged(replace(node, warnings=warnings, kernel_log=log, probes=known))
