"""`show`."""

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Device, Event, Node, RefusedError, wire
from nodetally.cli.events import read_history
from nodetally.cli.invocation import Json, Local, Url, say, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs import selection
from nodetally.outputs.history import select
from nodetally.settings import Loaded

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
        str | None,
        typer.Argument(metavar="[DEVICE]", help="A PCI address, UUID or serial; none for all."),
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
