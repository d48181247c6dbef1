"""A fault. It has this one shape, whatever it is on and whoever reported it."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

# The subject of a fault that is no card's.
NODE = ""

# Who reported a fault, unless that is a source of the node, which gives its own name.
# The card's probe found it in a reading:
READING = "reading"
# The card could not be read at all:
FAILURE = "failure"
# The library or the kernel log announced it, and it is latched:
LATCH = "latch"
# The library or the kernel log announced an event, which holds only for a while:
EVENT = "event"


@dataclass(frozen=True)
class Fault:
    """Something that is wrong. Its rule says what it costs, and what ends it."""

    code: str
    # The particulars. For an announced fault that is the kernel log's line, if there was one.
    detail: str = ""
    # The partition, port or site check that it is on.
    part: str = ""
    # The card's UUID, or its id while it has none.
    subject: str = NODE
    source: str = ""
    # When it was announced. The record dates a fault that was found by looking.
    since: str | None = None
    # What its evidence makes it cost, in place of its rule's effect.
    effect: Literal["degraded", "unhealthy"] | None = None
    # The fault was logged before the daemon first ran, so the card may have been reset since.
    inherited: bool = False
    # What has been seen since it was last announced: a request for a recovery, and the fewest links
    # that were up while some were down. The end of either is evidence of a repair.
    recovery_was_asked: bool = False
    links_down_to: int | None = None
    # When it was last announced, on the monotonic clock. A storm of events must not become a storm
    # of writes, so this is not stored, and a change of it is no change of the state.
    announced_at: float = field(default=-math.inf, compare=False)

    @property
    def key(self) -> tuple[str, str, str]:
        """Two faults of one subject are the same fault if this is equal."""
        return self.source, self.part, self.code


class Findings(NamedTuple):
    """What one look has found.

    A fault that the same source found earlier is over, unless it is among these, or `unchecked`.
    """

    found: tuple[Fault, ...] = ()
    # The code and the part of each fault that could not be looked for.
    unchecked: frozenset[tuple[str, str]] = frozenset()
