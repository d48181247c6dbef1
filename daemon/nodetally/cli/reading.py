"""`show`, `check` and `wait`."""

import json
import time
from enum import StrEnum
from typing import Annotated

import typer

from nodetally import wire
from nodetally.cli.invocation import Json, Local, Url, fail, say, seconds, with_settings
from nodetally.cli.source import ANSWER_SECONDS, Source
from nodetally.model import Node
from nodetally.outputs import verdict
from nodetally.outputs.verdict import CannotTellError, RefusedError, Status
from nodetally.settings import Loaded
from nodetally.text import printable


def node_or_look(source: Source) -> Node:
    """The node; if the daemon is not there, from a look of our own, and say so."""
    try:
        return source.node()
    except CannotTellError as error:
        if not source.asks_daemon or not source.is_this_host:
            raise
        say(f"{error}; probing this host instead")
        return source.look()


@with_settings
def show(
    loaded: Loaded,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", help="Redraw until interrupted.")] = False,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print the resource map and the devices. No daemon is needed."""
    if watch and as_json:
        raise RefusedError("--watch and --json exclude each other")
    if watch:
        from nodetally.cli.watching import keep_showing

        keep_showing(Source(loaded, url, local))
        return
    node = node_or_look(Source(loaded, url, local))
    for warning in node.warnings:
        say(warning)
    if as_json:
        data = wire.as_data(node)
        print(json.dumps({key: data[key] for key in ("resources", "devices", "probes")}, indent=2))
    else:
        from nodetally.cli import tables

        tables.console().print(tables.overview(node))


@with_settings
def check(
    loaded: Loaded,
    timeout: Annotated[
        str, typer.Option(metavar="DURATION", help="Give up after this long.")
    ] = f"{ANSWER_SECONDS:g}s",
    url: Url = None,
    local: Local = False,
) -> None:
    """Print one line. Exit 0 if the node is fit, 1 if it should be drained, 3 if unknown."""
    try:
        status, line = verdict.check(Source(loaded, url, local).node(seconds("--timeout", timeout)))
    except CannotTellError as error:
        status, line = Status.CANNOT_TELL, printable(f"UNKNOWN: {error}")
    print(line)
    raise typer.Exit(status)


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
        source = Source(loaded, url, local)
        try:
            if not (obstacle := _obstacle(source, goal, left)):
                return
            status = Status.NO
        except CannotTellError as error:
            # A last attempt that the timeout cut short says less than the one before it.
            if time.monotonic() < give_up or status is Status.CANNOT_TELL:
                status, obstacle = Status.CANNOT_TELL, str(error)
        time.sleep(max(min(0.1 if source.asks_daemon else 1, give_up - time.monotonic()), 0))
    fail(status, f"not {goal} after {timeout}: {obstacle}")


def _obstacle(source: Source, goal: Goal, patience: float) -> str:
    if goal is Goal.ALIVE:
        return "" if source.is_alive(patience) else "the poll loop has stalled"
    node = source.node(min(patience, ANSWER_SECONDS) if source.asks_daemon else patience)
    if goal is Goal.READY:
        return ", ".join(verdict.gaps(node))
    status, line = verdict.check(node)
    return line if status else ""
