"""Following the kernel log, in slices so small that a flood holds up no request."""

import asyncio
import contextlib
import math
from collections.abc import Iterable
from dataclasses import replace
from datetime import timedelta

from nodetally.api import KernelLogStatus, LogState
from nodetally.facts.kernel_log import LogEntry, LogReport
from nodetally.settings import Settings
from nodetally.sources.kernel_log.batch import Batch
from nodetally.sources.kernel_log.kmsg import Kmsg, LogRecord
from nodetally.sources.source import Publish
from nodetally.system.clock import Clock
from nodetally.times import timestamp
from nodetally_probes.api.log import LogReader, Signal
from nodetally_probes.linux import mlx5
from nodetally_probes.linux.aer import AerReader
from nodetally_probes.vendors import all_vendors

# A line is published at once, unless another line was published within this time.
_PACE_SECONDS = 0.1
# The time that a driver gets to take a provisional line back.
_PROVISIONAL_SECONDS = 0.2
_MOST_QUOTED = 300


def log_readers() -> dict[str | None, LogReader]:
    """The readers for one log: each vendor's, and under None that for PCIe and network adapters."""
    vendors, aer = all_vendors().items(), AerReader()
    readers = [(name, read) for name, vendor in vendors if (read := vendor.quirks.read_log)]
    return dict([*readers, (None, lambda message: aer(message) or mlx5.read_line(message))])


class KernelLogSource:
    """Has every vendor's patterns read each line that the kernel itself wrote."""

    def __init__(
        self, settings: Settings, clock: Clock, host_scanned: asyncio.Event, publish: Publish
    ) -> None:
        self._settings = settings
        self._path = settings.host_root / "dev/kmsg"
        self._clock = clock
        self._host_scanned = host_scanned
        self._publish = publish
        self._readers = log_readers()
        self._batch = Batch()
        self._status = self._published = KernelLogStatus(LogState.STARTING)
        self._started_at = clock.now()
        self._publish_at = -math.inf
        self._last_sequence = -1
        self._in_backlog = True
        publish(LogReport(self._status))

    async def poll(self) -> None:
        """Read what is there, for one deadline at most."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._settings.deadline):
                await self._read(follow=False)

    async def run(self) -> None:
        """Follow the log until cancelled. An unreadable log is tried again in each interval."""
        while True:
            await self._read(follow=True)
            if self._status.state is LogState.UNREADABLE:
                await self._clock.sleep(self._settings.interval)

    def take_recorded(self, records: Iterable[LogRecord], *, is_backlog: bool) -> None:
        """For a replay. A recording keeps only the lines about devices, so a gap is no loss."""
        self._in_backlog, self._status = is_backlog, KernelLogStatus(LogState.OK)
        for record in records:
            self._last_sequence = record.sequence - 1
            self._take(record)
        self._flush()

    async def _read(self, follow: bool) -> None:
        # Until the cards are known, a line could not be matched to a card.
        await self._host_scanned.wait()
        try:
            with contextlib.closing(Kmsg(self._path)) as log:
                self._in_backlog = True
                more = log.follow() if follow else None
                await self._drain(log)
                self._status = replace(self._status, state=LogState.OK, note="")
                self._flush()
                self._in_backlog = False
                while more is not None and not log.was_replaced():
                    await self._wait(more)
                    await self._drain(log)
        except OSError as error:
            note = f"the kernel log cannot be read: {self._path}: {error.strerror}"
            self._status = replace(self._status, state=LogState.UNREADABLE, note=note)
        finally:
            self._flush()

    async def _drain(self, log: Kmsg) -> None:
        while True:
            records = log.read()
            for record in records or ():
                self._take(record)
            if self._batch.is_full or self._clock.now() >= self._publish_at:
                self._flush()
            if records is None:
                return
            await asyncio.sleep(0)

    async def _wait(self, descriptor: int) -> None:
        """Wait until there may be more to read, or the lines that were held back are due."""
        # A file may also be replaced or written in ways that tell no one, as over a network.
        due = self._publish_at - self._clock.now() if self._has_news else self._settings.interval
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(descriptor, readable.set)
        try:
            await self._clock.sleep(due, readable)
        finally:
            loop.remove_reader(descriptor)

    def _take(self, record: LogRecord) -> None:
        skipped = record.sequence - self._last_sequence - 1
        if skipped < 0 and self._in_backlog and self._status.state is not LogState.STARTING:
            return  # The log was reopened, and this record was read before.
        if skipped > 0 and self._last_sequence >= 0:
            self._status = replace(self._status, lost_records=self._status.lost_records + skipped)
        self._last_sequence = record.sequence
        if not record.is_kernels:
            return
        for vendor, read in self._readers.items():
            for signal in read(record.message):
                if self._batch.add(vendor, signal, record) and signal.provisional:
                    self._publish_at = self._clock.now() + _PROVISIONAL_SECONDS

    @property
    def _has_news(self) -> bool:
        return bool(self._batch) or self._status != self._published

    def _flush(self) -> None:
        if self._has_news:
            batch, self._batch, self._published = self._batch, Batch(), self._status
            self._publish(LogReport(self._status, tuple(self._entry(*item) for item in batch)))
            self._publish_at = self._clock.now() + _PACE_SECONDS

    def _entry(
        self, vendor: str | None, signal: Signal, record: LogRecord, repeats: int
    ) -> LogEntry:
        # The kernel stamps its lines by a clock that matches the monotonic clock, except for drift.
        now, at = self._clock.now(), record.uptime
        if at > now:
            at = self._started_at if self._in_backlog else now
        return LogEntry(
            vendor,
            signal,
            line=record.message[:_MOST_QUOTED].rstrip(),
            sequence=record.sequence,
            time=timestamp(self._clock.wall() - timedelta(seconds=now - at)),
            at=at if self._in_backlog else now,
            is_backlog=self._in_backlog,
            repeats=repeats,
        )
