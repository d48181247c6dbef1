"""Choosing events from the history."""

import contextlib
import re
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta

from nodetally.api import Device, Event, Node, RefusedError
from nodetally.api.quantity import parse_duration
from nodetally.outputs import selection
from nodetally.times import timestamp
from nodetally_probes.api.pci import parse_address

_LONGEST_SECONDS = 100 * 365 * 86400
_OF_DEVICES = ("device", "signal", "slowdown", "repair")


def select(
    events: Sequence[Event],
    node: Node | None,
    device: str | None,
    since: str | None,
    now: datetime,
    job: str | None = None,
) -> Sequence[Event]:
    """The events that pass the given filters. Raises RefusedError."""
    if device is not None:
        events = _of_device(events, node, device)
    if since is not None:
        first = _parse_since(since, now)
        events = [event for event in events if _end_of(event) >= first]
    if job is not None:
        events = [event for event in events if job.strip() in _names_of_jobs(event)]
    return events


def _end_of(event: Event) -> str:
    if not event.seconds:
        return event.time
    return timestamp(datetime.fromisoformat(event.time) + timedelta(seconds=event.seconds))


def _names_of_jobs(event: Event) -> set[str | None]:
    pods = (f"{w.namespace}/{w.pod}" for w in event.workloads if w.pod)
    return {*pods, *(name for w in event.workloads for name in (w.id, w.pod))}


def _parse_since(text: str, now: datetime) -> str:
    """A timestamp, from a time or from a duration before now. Raises RefusedError."""
    text = text.strip()
    # A bare number could be seconds ago, or seconds since the epoch.
    if not text.isdecimal():
        with contextlib.suppress(ValueError):
            return timestamp(now - timedelta(seconds=min(parse_duration(text), _LONGEST_SECONDS)))
        # In a query, a `+` that was not escaped arrives as a space.
        for spelling in (text, "+".join(text.rsplit(" ", 1))):
            with contextlib.suppress(ValueError, OverflowError):
                moment = datetime.fromisoformat(spelling.upper())
                return timestamp(moment if moment.tzinfo else moment.replace(tzinfo=UTC))
    raise RefusedError(
        f"since: {text[:40]!r} is neither a duration such as 2h "
        "nor a time such as 2026-01-31T03:00:00Z"
    )


def _of_device(events: Sequence[Event], node: Node | None, name: str) -> list[Event]:
    """One device's events. It may have left the node long ago. Raises RefusedError.

    An id is a slot, and stands for every card that was in it. A UUID or a serial is one card.
    """
    wanted = parse_address(name) or name.strip().lower()
    device = node.find(name) if node else None
    family = [d for d in node.devices if device and _are_kin(d, device)] if node else []
    ids, uuids = {d.id for d in family}, {d.uuid for d in family} - {None}
    is_slot = wanted == (device and device.id)

    # An event that names no card belongs to the present card, unless a replacement came after it.
    present_since = {event.subject: event.time for event in events if event.state == "replaced"}

    def is_about_it(event: Event) -> bool:
        names = [event.subject, event.subject.rpartition("-")[0], event.uuid, event.serial]
        if event.state == "replaced":
            names += re.findall(r"[^ ()]+", event.message.partition(" is now ")[0])
        is_unnamed = event.uuid is None and event.time >= present_since.get(event.subject, "")
        return (
            wanted in (known.lower() for known in names if known)
            or event.uuid in uuids
            or (event.subject in ids and (is_slot or is_unnamed))
        )

    found = [event for event in events if event.kind in _OF_DEVICES and is_about_it(event)]
    if node and not (found or device):
        selection.find(node, name)
    return found


def _are_kin(one: Device, other: Device) -> bool:
    """Whether two devices are the same, or a card and its partition, which share their events."""
    return one.id == other.id or any(
        a.partition and a.parent == b.id for a, b in ((one, other), (other, one))
    )
