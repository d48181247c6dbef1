"""A recording in words: the heading of a replay, and the summary at the top of a capture."""

from collections.abc import Iterator

from nodetally.outputs.ticket import facts_of
from nodetally.recordings.recording import CAPTURE, Recording
from nodetally.recordings.replay import Replayed, replay

_MOST_CALLS = 5


def heading(recording: Recording) -> str:
    """`A recording: nvidia-smi -q, of 2026-03-01 12:00:00`."""
    kind = recording.kind
    if kind == CAPTURE:
        kind = "an anonymous capture" if recording.is_anonymous else "a capture"
        kind += f" by nodetally {recording.version}"
    return f"A recording, not this host: {kind}, of {when(recording) or 'an unknown time'}"


def when(recording: Recording) -> str | None:
    """The recording's time. Only a capture's has a zone, as other tools print local time."""
    if recording.time is None:
        return None
    return f"{recording.time:%Y-%m-%dT%H:%M:%S}" + ("Z" if recording.kind == CAPTURE else "")


def daemons_verdict(recording: Recording) -> str | None:
    """What the daemon on the recorded host said, if one answered."""
    daemon = recording.daemon
    return f"{daemon.get('verdict')}: {daemon.get('why')}" if daemon else None


def summary(recording: Recording) -> tuple[str, ...]:
    """The summary. It comes from a replay, so it reveals nothing that the file does not hold."""
    try:
        body = list(_body(recording, replay(recording)))
    except ValueError as error:
        body = [f"It cannot be replayed, which is a bug in nodetally: {error}"]
    stuck = [call for call in recording.calls if "seconds" not in call][:_MOST_CALLS]
    return (
        heading(recording),
        *body,
        *(f"A call that never returned: {call['name']} {call['arguments']}" for call in stuck),
    )


def _body(recording: Recording, replayed: Replayed) -> Iterator[str]:
    node = replayed.node
    yield f"Node {node.resources.node} is {node.verdict}: {node.why}"
    yield (
        f"Its daemon said {said}" if (said := daemons_verdict(recording)) else "No daemon answered"
    )
    yield from (f"It cannot tell: {item}" for item in replayed.untold)
    for device in node.devices:
        yield f"Device {device.id}"
        facts = facts_of(device).items()
        yield from (f"  {name:19}{fact}" for name, fact in facts if fact is not None)
        yield from (f"  {reason.code}: {reason.message}" for reason in device.reasons)
