"""The vendors' sources of a replay: one child process runs the real probes on recorded calls."""

import asyncio
import contextlib
import os
from collections import defaultdict, deque
from collections.abc import AsyncIterator
from dataclasses import replace
from typing import Any

from pydantic import TypeAdapter

from nodetally.facts.vendors import NEVER, VendorReport
from nodetally.recordings.capture import variables_in
from nodetally.recordings.recording import MAX_BYTES, Poll, Recording
from nodetally.sources.workers.table import SlotTable
from nodetally_probes import launch
from nodetally_probes.api import Listing, Options, ProbeState
from nodetally_probes.vendors import BUILT_IN
from nodetally_probes.worker import protocol
from nodetally_probes.worker.protocol import Answered, Failed, Listed

# A poll takes milliseconds, unless a made-up count keeps a probe in a loop.
_POLL_SECONDS = 20
_REPLIES = TypeAdapter(list[protocol.Message])


class ReplayedProbes:
    """Gives the report of each poll, in order of time."""

    def __init__(self, recording: Recording, child: asyncio.subprocess.Process) -> None:
        self._child = child
        self._tables: defaultdict[str, SlotTable] = defaultdict(SlotTable)
        self._calls: defaultdict[str, deque[dict[str, Any]]] = defaultdict(deque)
        for call in recording.calls:
            if "answer" in call or "error" in call:
                self._calls[call["vendor"]].append(call)

    async def report(self, poll: Poll, options: Options) -> VendorReport:
        """Raises ValueError or TimeoutError if the probe can make nothing of the calls."""
        report = VendorReport(poll.state, poll.message, poll.listing, taken_at=poll.at)
        calls = self._calls[poll.vendor]
        if poll.state is not ProbeState.OK or not (poll.listing or calls):
            return report
        replies = await self._ask(poll, options) if poll.vendor in BUILT_IN else []
        listings = (reply.listing for reply in replies if isinstance(reply, Listed))
        listing, table = poll.listing or next(listings, Listing(())), self._tables[poll.vendor]
        if listing.slots != table.listing.slots:
            table.clear()
        table.listing = listing
        for reply in replies:
            if isinstance(reply, Failed):
                raise ValueError(f"the probe {poll.vendor} fails on its calls: {reply.message}")
            if isinstance(reply, Answered):
                if reply.failed and reply.report.identity.index is not None:
                    table.identities[reply.slot] = reply.report.identity
                table.record(reply, poll.at)
        outcomes = {s: replace(a, read_at=a.read_at or NEVER) for s, a in poll.outcomes.items()}
        answers = tuple(map(outcomes.get, listing.slots, table.answers))
        return replace(report, listing=listing, answers=answers)

    async def _ask(self, poll: Poll, options: Options) -> list[protocol.Message]:
        waiting, calls = self._calls[poll.vendor], []
        while waiting and waiting[0]["at"] <= poll.at:
            calls.append(waiting.popleft())
        slots = poll.listing and [s for s in poll.listing.slots if s not in poll.outcomes]
        assert self._child.stdin and self._child.stdout
        self._child.stdin.write(
            protocol.encode({"options": options, "calls": calls, "slots": slots})
        )
        async with asyncio.timeout(_POLL_SECONDS):
            return _REPLIES.validate_json(await self._child.stdout.readline())


@contextlib.asynccontextmanager
async def started(recording: Recording) -> AsyncIterator[ReplayedProbes]:
    """The probes see the recorded variables that they read, and not this shell's."""
    environ = {name: value for name, value in os.environ.items() if not variables_in({name: value})}
    environ |= {name: recording.variables[name] for name in variables_in(recording.variables)}
    child = await asyncio.create_subprocess_exec(
        *launch.COMMAND,
        "--replay",
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        env=launch.with_import_path(environ),
        limit=MAX_BYTES,
    )
    try:
        yield ReplayedProbes(recording, child)
    finally:
        with contextlib.suppress(ProcessLookupError):
            child.kill()
        await child.wait()
