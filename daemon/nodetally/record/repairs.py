"""The events of `nodetally repair`, from the record that it keeps."""

from collections.abc import Sequence

from nodetally.api import Event
from nodetally.facts.repairs import Attempt, Repairs


def attempts_since(
    last_told: str | None, repairs: Repairs, history: Sequence[Event]
) -> tuple[str | None, list[Event]]:
    """An event for each attempt that has ended since the one which began at `last_told`.

    Also returns the next `last_told`. Attempts go by their order, since the clock may be set.
    """
    ended = [attempt for attempt in repairs.attempts if attempt.outcome]
    times = [attempt.time for attempt in ended]
    new = ended[times.index(last_told) + 1 :] if last_told in times else ended
    # An earlier release that has run meanwhile has dropped `last_told`, and kept the history.
    events = [event for event in map(_event, new) if event not in history]
    return (times[-1] if times else last_told), events


def _event(attempt: Attempt) -> Event:
    """The event stands at the attempt's end, after the events of its steps."""
    end = attempt.ended or attempt.time
    what = attempt.outcome, attempt.message, attempt.codes
    return Event(end, "repair", attempt.device, *what, attempt.uuid, attempt.serial, by=attempt.by)
