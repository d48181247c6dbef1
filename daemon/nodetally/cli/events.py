"""`events`."""

from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Event, Node, wire
from nodetally.api.responses import Events
from nodetally.cli.invocation import Json, Url, say, with_settings
from nodetally.facts.stored import History
from nodetally.operations.reader import NodeReader
from nodetally.outputs.history import select
from nodetally.settings import Loaded
from nodetally.state.record_file import RecordFile


@with_settings
def events(
    loaded: Loaded,
    device: Annotated[
        str | None,
        typer.Argument(metavar="[DEVICE]", help="A PCI address, UUID or serial; none for all."),
    ] = None,
    since: Annotated[
        str | None, typer.Option(metavar="WHEN", help="A duration such as `2h`, or a time.")
    ] = None,
    job: Annotated[
        str | None,
        typer.Option(metavar="ID", help="Only what befell this job's or this pod's devices."),
    ] = None,
    as_json: Json = False,
    url: Url = None,
) -> None:
    """Print the history, oldest first. No daemon is needed."""
    reader = NodeReader(loaded, url)
    node, everything = read_history(reader)
    if node is None and device is not None:
        node = reader.look()
    chosen = tuple(select(everything, node, device, since, datetime.now(UTC), job))
    if as_json:
        print(wire.dump(Events(chosen, reader.settings.demo), indent=2).decode())
    elif chosen:
        from nodetally.cli import details, tables

        tables.console().print(details.history(chosen))
    elif job is not None and not reader.settings.processes:
        say("no events; jobs are named in the history only with `processes = true`")
    else:
        say("no events")


def read_history(reader: NodeReader) -> tuple[Node | None, Sequence[Event]]:
    """The daemon's node and events; if it does not answer, the events that it has stored."""
    if reader.asks_daemon:
        try:
            node = reader.ask_when_started()
            with reader.client() as client:
                return node, client.events()
        except CannotTellError as error:
            if not reader.is_this_host:
                raise
            say(f"{error}; reading the stored history instead")
    stored = RecordFile(reader.settings.state_folder / "events.json", History()).load(owner=False)
    if stored.problem and not stored.record.events:
        raise CannotTellError(stored.problem)
    return None, stored.record.events
