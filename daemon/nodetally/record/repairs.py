"""The events of `nodetally repair`, from the record that it keeps."""

from nodetally.api import Event
from nodetally.facts.repairs import Repairs


def attempts_since(last_told: str | None, repairs: Repairs) -> tuple[str | None, list[Event]]:
    """An event for each attempt that has ended since the one which began at `last_told`.

    Also returns the next `last_told`. Attempts go by their order, since the clock may be set.
    """
    ended = [attempt for attempt in repairs.attempts if attempt.outcome]
    times = [attempt.time for attempt in ended]
    new = ended[times.index(last_told) + 1 :] if last_told in times else ended
    events = [
        Event(
            *(a.time, "repair", a.device, a.outcome, a.message, a.codes, a.uuid, a.serial),
            by=a.by,
            seconds=a.seconds,
        )
        for a in new
    ]
    return (times[-1] if times else last_told), events
