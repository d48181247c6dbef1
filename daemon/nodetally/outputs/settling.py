"""Waiting for a reading that can tell whether devices are clean."""

import time
from collections.abc import Sequence

from nodetally.api import CannotTellError, Node, ProbeStatus
from nodetally.outputs import selection
from nodetally.outputs.asking import ANSWER_SECONDS, Asker
from nodetally.outputs.check import is_unclean

IDLE_SECONDS = 30
# The time that the last job's processes get to end.
_GRACE_SECONDS = 3


def once_settled(reader: Asker, names: Sequence[str], patience: float) -> Node:
    """The first node whose devices are clean, or else one that was read after the grace."""
    began = time.monotonic()
    grace = min(_GRACE_SECONDS, patience / 4)
    # Each probe's count of polls, and the time, at the moment when the grace ended.
    polls: dict[str, int] | None = None
    ended = 0.0
    while (left := began + patience - time.monotonic()) > 0:
        is_past_grace = time.monotonic() >= began + grace
        # The last request must have time to be answered, or the daemon would seem to be away.
        node = reader.node(min(max(left, 1), ANSWER_SECONDS) if reader.asks_daemon else left)
        unclean = {device.probe for device in selection.named(node, names) if is_unclean(device)}
        if not unclean or (is_past_grace and not reader.asks_daemon):
            return node
        if polls is None and is_past_grace:
            polls, ended = {probe.name: probe.polls for probe in node.probes}, time.time()
        elif polls and all(
            _has_polled_since(probe, polls.get(probe.name, 0), ended)
            for probe in node.probes
            if probe.name in unclean
        ):
            return node
        time.sleep(0.1)
    raise CannotTellError(f"a device was not clean, and no fresh reading came in {patience:g}s")


def _has_polled_since(probe: ProbeStatus, polls: int, moment: float) -> bool:
    """Whether a whole poll has run since `moment`. The first to end may have begun earlier."""
    began = (probe.last_success_timestamp or 0) - (probe.poll_seconds or 0)
    return probe.polls > (polls if began >= moment else polls + 1)
