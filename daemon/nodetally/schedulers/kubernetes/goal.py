"""What the Node object should say, given all that the daemon has answered so far."""

import math
from typing import NamedTuple

from nodetally.api import Node, Verdict
from nodetally.outputs.check import Status, check_node, line_for_schedulers
from nodetally.outputs.last_known import as_last_known
from nodetally.schedulers.kubernetes.patches import Condition

# Long enough for a restart or an upgrade of the daemon to pass unnoticed.
UNKNOWN_AFTER_SECONDS = 120
_FINE = Condition("False", "AcceleratorsHealthy", "No accelerator has a known fault")


class Goal(NamedTuple):
    """A part that is None cannot be told, and stays as it is."""

    node: Node | None
    condition: Condition | None
    is_closed: bool | None


class Goals:
    """Remembers what was last known, and since when nothing is."""

    def __init__(self) -> None:
        self._known: Node | None = None
        self._doubted_since = math.inf

    def next(self, node: Node | None, trouble: str, now: float) -> Goal:
        """`node` is None if the daemon gave no answer, and `trouble` then says why."""
        verdict = node.verdict if node else Verdict.UNKNOWN
        why = line_for_schedulers(node) if node else trouble
        known = node and as_last_known(node, self._known)
        self._known = known or self._known
        is_closed = verdict.is_out if verdict.is_out or verdict is Verdict.FINE else None
        # A pause closes the node, but says nothing about its health.
        if node is None or check_node(node).status is Status.CANNOT_TELL:
            self._doubted_since = min(self._doubted_since, now)
            is_overdue = now >= self._doubted_since + UNKNOWN_AFTER_SECONDS
            unknown = Condition("Unknown", "Paused" if is_closed else "CannotTell", why)
            return Goal(known, unknown if is_overdue else None, is_closed)
        self._doubted_since = math.inf
        reason = "AcceleratorFault" if verdict is Verdict.FAULTY else "Cordoned"
        return Goal(known, Condition("True", reason, why) if is_closed else _FINE, is_closed)
