"""How fast a card has been running. None of this is stored, but the faults that come of it are."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

# A second at full speed outweighs one and a half of a slowdown, so that must hold for 6 in 10.
_WEIGHT_OF_CALM = 1.5


class Slowdown(NamedTuple):
    """What one reading shows to be slowing a card."""

    # `power_brake`, `heat`, `hardware`, `power_limit`, `locked_clocks` or `unexplained`.
    cause: str
    # The cause and the clocks, for people.
    words: str


@dataclass(frozen=True)
class Spell:
    """A time in which a card was slowed more often than not. Times are on the monotonic clock."""

    slowdown: Slowdown
    began: float
    # When it was last seen in two readings running. One alone may be a change of clocks.
    last: float
    is_now: bool = True
    # Whether it has gone on for `slow_after`.
    is_lasting: bool = False
    # Until then: the seconds for which it was watched, and by how many the slowdown is ahead.
    seconds: float = 0
    lead: float = 0
    # From then on: the seconds for which it has been over.
    calm: float = 0


def continued(
    spell: Spell | None, found: Slowdown | None, at: float, seconds: float, window: float
) -> Spell | None:
    """The spell after a reading that stands for `seconds`; None if there is none, or no longer."""
    if spell is None:
        return found and Spell(found, at, at, lead=seconds)
    watched = spell.seconds + seconds
    if found:
        # The first words for a cause are kept, so that a fault's text does not change in each poll.
        slowdown = spell.slowdown if spell.slowdown.cause == found.cause else found
        last, calm = (at, 0.0) if spell.is_now else (spell.last, max(spell.calm - seconds, 0))
        is_lasting = spell.is_lasting or watched >= window
        return Spell(
            slowdown, spell.began, last, True, is_lasting, watched, spell.lead + seconds, calm
        )
    lead, calm = spell.lead - _WEIGHT_OF_CALM * seconds, spell.calm + seconds
    if (calm >= window) if spell.is_lasting else (lead < 0):
        return None
    return replace(spell, is_now=False, seconds=watched, lead=lead, calm=calm)


@dataclass(frozen=True)
class Pace:
    """What is known of one card's speed over time."""

    # The spells that become the faults of these names.
    crippled: Spell | None = None
    slow: Spell | None = None
    # The spell of a slowdown of any cause, which the history tells of.
    throttled: Spell | None = None
    # The highest that it has had, for a vendor that gives no maximum, and for a limit that is cut.
    best_clock: float = 0
    best_limit: float = 0
    # The driver's reasons for lowering its clock, each with the seconds for which it has held.
    throttled_seconds: Mapping[str, float] = field(default_factory=dict)
    # The slowdown findings in its last two readings, the older first.
    findings: tuple[frozenset[str], frozenset[str]] = (frozenset(), frozenset())
