"""Publishing a vendor's answers as they come, unless they could mislead."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import replace

from nodetally.facts.vendors import NEVER, VendorReport
from nodetally.sources.workers.blame import Blame
from nodetally.sources.workers.pool import Pool
from nodetally.sources.workers.table import SlotTable
from nodetally_probes.api import Finding, ProbeState
from nodetally_probes.api.pci import Function

# Answers that arrive within this time are published together, so a quick poll is merged once.
_GATHER_SECONDS = 0.25
_WARNING_POLLS = 10


class Reporter:
    """Turns the `SlotTable` and the `Blame` of one vendor into reports."""

    def __init__(
        self, table: SlotTable, blame: Blame, pool: Pool, publish: Callable[[VendorReport], None]
    ) -> None:
        self._table, self._blame, self._pool, self._publish = table, blame, pool, publish
        self._timer: asyncio.TimerHandle | None = None
        self._warning, self._warns_until = "", 0
        self.report = VendorReport()
        self.polls = 0
        self.poll_seconds: float | None = None

    def warn(self, warning: str) -> None:
        """Warn of the daemon's own trouble for several polls, so that a scrape sees it."""
        self._warning, self._warns_until = warning, self.polls + _WARNING_POLLS
        self._emit(self.report)

    def publish_soon(self) -> None:
        """Publish after a short delay, so that answers which arrive together share one report."""
        loop = asyncio.get_running_loop()
        self._timer = self._timer or loop.call_later(_GATHER_SECONDS, self.publish)

    def hold_back(self) -> None:
        """Cancel a pending `publish_soon`."""
        if self._timer:
            self._timer.cancel()
        self._timer = None

    def publish(self, *, with_gaps: bool = False) -> None:
        """Publish what is known.

        While a slot is unread the old report stays, because that slot may hold any card.
        `with_gaps` publishes the answers all the same.
        """
        self.hold_back()
        now, table = time.monotonic(), self._table
        for slot, suspect in self._blame.suspects.items():
            table.mark_failed(slot, [suspect.condition], now, suspected=not suspect.is_convicted)
        if outage := self._blame.outage:
            self.announce(*outage)
        elif table.listed_at != NEVER and (with_gaps or not table.unread):
            self._publish_answers()
        elif self.report.state is ProbeState.STARTING:
            read = tuple(answer for answer in table.answers if answer.read_at != NEVER)
            self._emit(replace(self.report, listing=table.listing, answers=read))
        else:
            self._emit(self.report)

    def announce(
        self, state: ProbeState, message: str = "", bus: tuple[Function, ...] = ()
    ) -> None:
        """Publish a state in which there are no answers."""
        self.hold_back()
        self._table.expire()
        # A failure keeps the last listing, for its versions; an empty answer replaces it.
        listing = None if state is ProbeState.OK else self.report.listing
        report = replace(self.report, state=state, message=message, listing=listing, bus=bus)
        self._emit(replace(report, answers=(), taken_at=time.monotonic()))

    def _publish_answers(self) -> None:
        table, answers = self._table, self._table.answers
        findings = {a.report.conditions[0].finding if a.failed else None for a in answers}
        if findings == {Finding.ACCESS_DENIED}:
            self.announce(ProbeState.ACCESS_DENIED, "on every device")
            return
        taken_at = max([table.listed_at, *(a.read_at for a in answers if not a.failed)])
        report = replace(
            self.report,
            state=ProbeState.OK,
            message="",
            listing=table.listing,
            answers=answers,
            bus=table.bus,
            taken_at=taken_at,
            last_success_timestamp=time.time() - (time.monotonic() - taken_at),
        )
        self._emit(report)

    def _emit(self, report: VendorReport) -> None:
        warnings = [self._warning] if self.polls < self._warns_until else []
        if report.answers:
            causes = sorted(set(filter(None, self._table.unheard.values())))
            warnings += [f"Xids are not being heard, because {cause}" for cause in causes]
        self.report = replace(
            report,
            warnings=tuple(warnings),
            polls=self.polls,
            poll_seconds=self.poll_seconds,
            worker_starts=self._pool.starts,
            workers=len(self._pool.workers()),
            discarded=self._table.dropped_fields + self._pool.garbled_lines,
        )
        self._publish(self.report)
