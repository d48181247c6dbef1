"""Merging the sources' facts into the store, whenever one of them changes."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from typing import Any, TypeVar

from nodetally import rules
from nodetally.api import CheckResult, Event, KernelLogStatus, LogState
from nodetally.api.sources import SourceStatus
from nodetally.engine.restarts import keep_running
from nodetally.engine.store import NodeStore
from nodetally.facts.faults import Findings
from nodetally.facts.host import HostFacts
from nodetally.facts.kernel_log import LogEntry, LogReport
from nodetally.facts.marks import Marks
from nodetally.facts.pods import Assignments
from nodetally.facts.ports import PortScan
from nodetally.facts.stored import History, State
from nodetally.facts.vendors import VendorReport
from nodetally.merge.inputs import Inputs, Snapshot
from nodetally.merge.snapshot import merge
from nodetally.record.changes import record_changes
from nodetally.record.slowdowns import Slowdowns
from nodetally.record.usage import Accounts, account
from nodetally.settings import Settings
from nodetally.sources.source import Publish, Source
from nodetally.state.history import extended
from nodetally.state.persisted import Persisted
from nodetally.state.takeover import combine_histories, combine_states
from nodetally.system.clock import Calendar, Clock
from nodetally.times import timestamp
from nodetally_probes.api import DeviceEvent, ProbeState

_T = TypeVar("_T")
_S = TypeVar("_S", bound=Source)
# How long a stopping daemon waits for the disk. An unflushed file is lost only in a power cut.
_FLUSH_SECONDS = 2
_LEAST_RETRY_SECONDS = 1
# For how long the wall clock must stay ahead before anything expires by it.
_CLOCK_STEP_INTERVALS = 60


class Engine:
    """Owns the facts, the state folder's records and the store. It lives on the event loop."""

    def __init__(
        self,
        settings: Settings,
        environ: Mapping[str, str],
        clock: Clock,
        *,
        is_owner: bool,
        is_one_look: bool = False,
        on_event: Callable[[Event], None] = lambda event: None,
    ) -> None:
        """Only the owner of the state folder writes to it."""
        self.settings = settings
        self.clock = clock
        self.calendar = Calendar(clock, _CLOCK_STEP_INTERVALS * settings.interval)
        self.is_owner = is_owner
        self.store = NodeStore(clock, self._merge)
        self._environ, self._is_one_look = environ, is_one_look
        self._on_event = on_event
        self._state = Persisted(settings.state_folder / "state.json", State(), owner=is_owner)
        self._history = Persisted(settings.state_folder / "events.json", History(), owner=is_owner)
        self._sources: dict[str, Source] = {}
        # The latest facts, by their type and then by their source.
        self._facts: defaultdict[type, dict[str, Any]] = defaultdict(dict)
        self._device_events: list[tuple[str, DeviceEvent]] = []
        self._log_entries: list[LogEntry] = []
        self.history_ends = next((e.time for e in reversed(self._history.record.events)), None)
        self._warnings: dict[str, str] = {}
        self._snapshot: Snapshot | None = None
        self._accounts: Accounts = {}
        self._slowdowns = Slowdowns()
        self._merged_at = clock.now()
        self._ready_at = math.inf
        self._polled_at = clock.now()
        self._failure: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.store.publish(None, self._history.record.events, is_ready=False, expires_at=math.inf)

    @property
    def host(self) -> HostFacts | None:
        """None until the host has been scanned."""
        return self._latest(HostFacts)

    @property
    def state(self) -> State:
        """The stored state. It is replaced and never mutated, so any thread may read it."""
        return self._state.record

    def attach(self, name: str, make: Callable[[Publish], _S]) -> _S:
        """Add a source. A vendor's source must have the vendor's name."""
        self._sources[name] = source = make(partial(self._take, name))
        return source

    async def poll(self, *names: str) -> None:
        """Have these sources report now; with no name, all of them."""
        await asyncio.gather(*map(self._poll_alone, names or self._sources))
        if self._failure.done():
            self._failure.result()

    async def run(self) -> None:
        """Run the sources until cancelled, then leave no state unwritten.

        Raises what a merge raises: a restart is better than a map that no one keeps current.
        """
        settings = self.settings
        try:
            async with asyncio.TaskGroup() as tasks:
                for name, source in self._sources.items():
                    tasks.create_task(self.supervise(f"the source {name}", source.run))
                for record in (self._state, self._history):
                    writing = record.keep_written(settings.interval, settings.deadline, self._merge)
                    tasks.create_task(writing)
                await asyncio.shield(self._failure)
        finally:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_FLUSH_SECONDS):
                    await asyncio.gather(self._state.close(), self._history.close())

    async def supervise(self, name: str, job: Callable[[], Awaitable[None]]) -> None:
        """Run a source or a follower. Its failure is a warning, and it is started again."""
        retry_seconds = max(self.settings.interval, _LEAST_RETRY_SECONDS)
        await keep_running(name, job, partial(self.warn, name), self.clock, retry_seconds)

    def start_deadline(self) -> None:
        """Serve the map one `deadline` from now at the latest, even if a vendor is silent."""
        self._ready_at = min(self._ready_at, self.clock.now() + self.settings.deadline)
        self._merge()

    def is_alive(self) -> bool:
        """Whether the sources are still being polled. A hung device does not stop that."""
        allowed = 2 * (self.settings.interval + self.settings.deadline) + 5
        return self.clock.now() < self._polled_at + allowed

    def warn(self, topic: str, warning: str | None) -> None:
        """Raise, replace or withdraw the warning on a topic."""
        if self._warnings.get(topic, "") != (warning or ""):
            self._warnings[topic] = warning or ""
            self._merge()

    def record(self, event: Event) -> None:
        """Add an event that no merge can find."""
        self._history.update(extended(self._history.record, [event]))
        self._on_event(event)
        self._merge()

    async def take_over(self) -> None:
        """Become the state folder's owner, and keep what the last owner stored."""
        self.is_owner = True
        await self._state.take_over(combine_states)
        await self._history.take_over(combine_histories)
        self._merge()

    async def _poll_alone(self, name: str) -> None:
        warning = None
        try:
            await self._sources[name].poll()
        except Exception as error:  # The isolation boundary.
            warning = f"the source {name} has failed: {error!r}"
        self.warn(f"polling {name}", warning)

    def _take(self, source: str, *facts: object) -> None:
        is_news = False
        for fact in facts:
            if isinstance(fact, DeviceEvent):
                self._queue(source, fact)
                continue
            if isinstance(fact, LogReport):
                self._log_entries += fact.entries
                is_news, fact = True, fact.status
            if isinstance(fact, SourceStatus):
                self._polled_at = self.clock.now()
            latest = self._facts[type(fact)]
            is_news |= fact != latest.get(source)
            latest[source] = fact
        if is_news:
            self._merge()

    def _latest(self, kind: type[_T]) -> _T | None:
        """The fact of a type that only one source reports."""
        return next(iter(self._facts[kind].values()), None)

    def _queue(self, source: str, event: DeviceEvent) -> None:
        """Events that arrive together are merged together, so that a storm costs few merges."""
        if rules.default_rule(event.code) is not None:
            if not self._device_events:
                asyncio.get_running_loop().call_soon(self._merge)
            self._device_events.append((source, event))

    def _merge(self) -> None:
        if (host := self.host) is None or self._failure.done():
            return
        try:
            self._publish(self._gather(host))
        except Exception as error:  # A bug here ends `run`, and not the caller.
            self._failure.set_exception(error)
            self.store.publish(None, (), is_ready=False, expires_at=math.inf)

    def _gather(self, host: HostFacts) -> Inputs:
        events, self._device_events = tuple(self._device_events), []
        entries, self._log_entries = tuple(self._log_entries), []
        problems = (*self._state.problems, *self._history.problems)
        return Inputs(
            settings=self.settings,
            environ=self._environ,
            host=host,
            reports=self._facts[VendorReport],
            now=self.clock.now(),
            time=timestamp(self.clock.wall()),
            epoch=self.calendar.epoch(),
            marks=self._latest(Marks) or Marks(),
            events=events,
            findings={name: self._facts[Findings].get(name) for name in self._sources},
            sources=self._facts[SourceStatus],
            warnings=(*problems, *filter(None, self._warnings.values())),
            kernel_log=self._latest(KernelLogStatus) or KernelLogStatus(),
            log_entries=entries,
            history_ends=self.history_ends,
            ports=self._latest(PortScan),
            assignments=self._latest(Assignments) or Assignments(),
            checks=self._facts[CheckResult],
            is_one_look=self._is_one_look,
        )

    def _publish(self, inputs: Inputs) -> None:
        """Merge, write what has changed, and only then show it."""
        before, stored, history = self._snapshot, self._state.record, self._history.record
        earlier = before.node if before else None
        after = merge(stored, before.card_states if before else {}, inputs)
        after, happened = record_changes(stored, earlier, after, history, inputs)
        # After a freeze, the last readings say nothing of the time since they went stale.
        seconds = min(inputs.now, before.expires_at) - self._merged_at if before else 0
        self._accounts, node = account(self._accounts, earlier, after.node, seconds, inputs.now)
        self._snapshot, self._merged_at = after, inputs.now
        self._state.update(after.state)
        revisions = list(self._slowdowns.follow(after, inputs))
        if happened or revisions:
            self._history.update(extended(history, [*happened, *(r.event for r in revisions)]))
            for event in (*happened, *(r.event for r in revisions if r.is_news)):
                self._on_event(event)
        starting = any(probe.state is ProbeState.STARTING for probe in after.node.probes)
        if not starting and inputs.kernel_log.state is not LogState.STARTING:
            self._ready_at = -math.inf
        is_ready = inputs.now >= self._ready_at
        expires_at = after.expires_at if is_ready else min(after.expires_at, self._ready_at)
        events = self._history.record.events
        self.store.publish(node, events, is_ready=is_ready, expires_at=expires_at)
