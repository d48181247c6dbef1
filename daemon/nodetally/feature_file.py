"""Keeping a Node Feature Discovery file current. It is left in place on exit, and then expires."""

import asyncio
import contextlib
import time
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from nodetally.outputs import kubernetes
from nodetally.state.files import replace_file
from nodetally.tally import Tally
from nodetally.threads import in_thread
from nodetally_probes.report import ProbeState

_RENEW_SECONDS = kubernetes.LIFETIME.total_seconds() / 3


async def keep_current(path: Path, tally: Tally) -> None:
    """Rewrite the file when its labels change or its expiry nears, until cancelled."""
    merged = asyncio.Event()
    tally.ledger.follow(lambda _: merged.set())
    written, renew_at = None, 0.0
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_RENEW_SECONDS):
                await merged.wait()
        merged.clear()
        node = tally.node()
        # Until every vendor has answered, the last run's labels are better than half of ours.
        starting = node is None or any(p.state is ProbeState.STARTING for p in node.probes)
        if node is None or (starting and written is None):
            continue
        labels = kubernetes.labels(node)
        if labels == written and time.monotonic() < renew_at:
            continue
        text = kubernetes.feature_file(labels, datetime.now(UTC))
        try:
            await in_thread(partial(replace_file, path, text))
        except OSError as error:
            tally.ledger.warn("feature file", f"{path} cannot be written ({error.strerror})")
        else:
            written, renew_at = labels, time.monotonic() + _RENEW_SECONDS
            tally.ledger.warn("feature file", None)
