"""Which events are dropped when the history is full. Noise never pushes out a fault."""

from bisect import insort
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from enum import IntEnum
from operator import attrgetter

from nodetally import rules
from nodetally.api import Event, Health
from nodetally.api.node import FAILED_STATES
from nodetally.facts.stored import MAX_EVENTS, History
from nodetally.rules import Effect

# This many events of each weight are kept, however many graver events there are.
_RESERVE = 100
_FAULTS = (Health.UNHEALTHY, Health.MISSING, *FAILED_STATES)
_CIRCUMSTANCES = (
    *("rebooted", "replaced", "removed", "driver_changed", "power_limit_changed"),
    *("throttled", "down"),
    *("cordoned", "uncordoned", "open", "cleared", "paused", "resumed"),
)


class _Weight(IntEnum):
    NOISE = 0
    CIRCUMSTANCE = 1
    # A fault, or the event that ends it.
    FAULT = 2


def extended(history: History, added: Iterable[Event]) -> History:
    """The history with the events added.

    While it is too long, the most repeated event of the lowest weight loses its oldest copy.
    """
    events = history.events
    for event in added:
        events = (*events, event) if event.seconds is None else _with_span(events, event)
    if len(events) <= MAX_EVENTS:
        return History(events)
    places: dict[_Weight, dict[object, deque[int]]] = {w: defaultdict(deque) for w in _Weight}
    for place, (event, weight) in enumerate(zip(events, _weights(events), strict=True)):
        places[weight][event.subject, event.state, event.codes].append(place)
    dropped: set[int] = set()
    while len(events) - len(dropped) > MAX_EVENTS:
        runs = next(r for r in places.values() if sum(map(len, r.values())) > _RESERVE).values()
        dropped.add(max(filter(None, runs), key=lambda run: (len(run), -run[0])).popleft())
    return History(tuple(event for place, event in enumerate(events) if place not in dropped))


def _with_span(events: Sequence[Event], span: Event) -> tuple[Event, ...]:
    """Insert an event that has a duration at its start time, replacing any earlier version."""
    key = attrgetter("time", "kind", "subject")
    others = [event for event in events if key(event) != key(span)]
    insort(others, span, key=attrgetter("time"))
    return tuple(others)


def _weights(events: Sequence[Event]) -> Iterator[_Weight]:
    # The codes in the last event of each subject that has a fault.
    faulty: dict[str, tuple[str, ...]] = {}
    for event in events:
        if event.kind == "signal":
            yield _Weight.FAULT if _is_grave(event.state) else _Weight.NOISE
        elif event.kind == "repair":
            yield _Weight.CIRCUMSTANCE if event.state == "blocked" else _Weight.FAULT
        elif event.state in _CIRCUMSTANCES:
            yield _Weight.CIRCUMSTANCE
        elif event.state in _FAULTS:
            # A temperature may flap on a device that is already out, and that is only noise.
            known, faulty[event.subject] = faulty.get(event.subject), event.codes
            is_new = known is None or any(map(_is_grave, {*event.codes} - {*known}))
            yield _Weight.FAULT if is_new else _Weight.NOISE
        else:
            yield _Weight.NOISE if faulty.pop(event.subject, None) is None else _Weight.FAULT


def _is_grave(code: str) -> bool:
    return rules.rule_for(code, {}).effect >= Effect.UNHEALTHY
