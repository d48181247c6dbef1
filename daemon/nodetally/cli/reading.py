"""`show` and `wait`."""

import json
import time
from collections.abc import Sequence
from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Device, Event, Node, RefusedError, wire
from nodetally.cli.events import read_history
from nodetally.cli.invocation import Json, Local, Url, fail, say, seconds, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs import selection
from nodetally.outputs.asking import ANSWER_SECONDS
from nodetally.outputs.check import Status, check_node
from nodetally.outputs.history import select
from nodetally.settings import Loaded
from nodetally.verdicts import gaps

_SHOWN = (
    "resources",
    "devices",
    "probes",
    "health",
    "reasons",
    "kernel_log",
    "ports",
    "checks",
    "cordons",
    "verdict",
    "why",
    "enforce",
)


def shown(node: Node) -> dict[str, object]:
    """What `show --json` prints."""
    data = wire.as_data(node)
    return {key: data[key] for key in _SHOWN}


def node_or_look(reader: NodeReader) -> Node:
    """The node; if the daemon is not there, from a look of our own, and say so."""
    try:
        return reader.node()
    except CannotTellError as error:
        if not reader.asks_daemon or not reader.is_this_host:
            raise
        say(f"{error}; probing this host instead")
        return reader.look()


@with_settings
def show(
    loaded: Loaded,
    device: Annotated[
        str | None, typer.Argument(metavar="[DEVICE]", help="An id, UUID or serial; none for all.")
    ] = None,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Redraw until interrupted.")] = False,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print the resource map and the devices, or one device in full. No daemon is needed."""
    if watch and (as_json or device is not None):
        raise RefusedError(f"--watch and {'--json' if as_json else 'a device'} exclude each other")
    if watch:
        from nodetally.cli.watching import keep_showing

        keep_showing(NodeReader(loaded, url, local))
        return
    node = node_or_look(reader := NodeReader(loaded, url, local))
    for warning in node.warnings:
        say(warning)
    if device is not None:
        _show_device(reader, node, selection.find(node, device), as_json)
    elif as_json:
        print(json.dumps(shown(node), indent=2))
    else:
        from nodetally.cli import tables

        tables.console().print(tables.overview(node))


def _show_device(reader: NodeReader, node: Node, device: Device, as_json: bool) -> None:
    everything: Sequence[Event] = ()
    try:
        _, everything = read_history(reader)
    except CannotTellError as error:
        say(str(error))
    events = select(everything, node, device.uuid or device.id, None, datetime.now(UTC))
    if as_json:
        data = wire.as_data(device) | {"events": list(map(wire.as_data, events))}
        print(json.dumps(data, indent=2))
    else:
        from nodetally.cli import details, tables

        tables.console().print(details.device(node, device, events))


class Goal(StrEnum):
    """What to wait for."""

    ALIVE = "alive"
    READY = "ready"
    HEALTHY = "healthy"


@with_settings
def wait(
    loaded: Loaded,
    goal: Annotated[
        Goal,
        typer.Option("--for", help="`/healthz` passes, `/readyz` passes, or `check` passes."),
    ] = Goal.READY,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Give up after this.")] = "60s",
    url: Url = None,
    local: Local = False,
) -> None:
    """Wait until the node is ready, as a boot script would."""
    if goal is Goal.ALIVE and local:
        raise RefusedError("only a daemon can be alive; leave out --local")
    give_up = time.monotonic() + seconds("--timeout", timeout)
    status, obstacle = Status.CANNOT_TELL, "no answer"
    while (left := give_up - time.monotonic()) > 0:
        # Anew each time: the daemon may start while we wait.
        reader = NodeReader(loaded, url, local)
        try:
            if not (obstacle := _obstacle(reader, goal, left)):
                return
            status = Status.NO
        except CannotTellError as error:
            # A last attempt that the timeout cut short says less than the one before it.
            if time.monotonic() < give_up or status is Status.CANNOT_TELL:
                status, obstacle = Status.CANNOT_TELL, str(error)
        time.sleep(max(min(0.1 if reader.asks_daemon else 1, give_up - time.monotonic()), 0))
    fail(status, f"not {goal} after {timeout}: {obstacle}")


def _obstacle(reader: NodeReader, goal: Goal, patience: float) -> str:
    if goal is Goal.ALIVE:
        return "" if reader.is_alive(patience) else "the poll loop has stalled"
    node = reader.node(min(patience, ANSWER_SECONDS) if reader.asks_daemon else patience)
    if goal is Goal.READY:
        return ", ".join(gaps(node))
    status, line = check_node(node)
    return line if status else ""
