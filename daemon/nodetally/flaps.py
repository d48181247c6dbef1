"""Damping what fails again and again: a card, a port, or a GPU that Ray could take back.

Each caller counts the outages within a window, or waits until the thing has been good for a while.
Times may be on any clock, and a count of polls can serve as a clock too.
"""

import math
from dataclasses import dataclass

_MOST_KEPT = 100


@dataclass(frozen=True)
class Flaps:
    """When each of a thing's outages began. One outage counts once, however long it lasts."""

    began: tuple[float, ...] = ()
    # Whether the last outage still lasts, and else when it ended.
    is_open: bool = False
    ended: float = 0

    def failing(self, now: float) -> "Flaps":
        """The outages after the thing is seen to be out."""
        return self if self.is_open else Flaps((*self.began, now)[-_MOST_KEPT:], is_open=True)

    def working(self, now: float) -> "Flaps":
        """The outages after the thing is seen to work."""
        return Flaps(self.began, ended=now) if self.is_open else self

    def count(self, now: float, window: float) -> int:
        """How many outages have begun within the window."""
        return sum(at + window > now for at in self.began)

    def falls_at(self, now: float, window: float) -> float:
        """When `count` next falls."""
        return min((at + window for at in self.began if at + window > now), default=math.inf)

    def has_been_good(self, now: float, hold: float) -> bool:
        """Whether the thing has worked for `hold` since its last outage."""
        return not self.is_open and (not self.began or now >= self.ended + hold)
