"""`wait`."""

import time
from enum import StrEnum
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Node, Occupancy, RefusedError
from nodetally.cli.invocation import Local, Url, fail, seconds, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs.asking import ANSWER_SECONDS
from nodetally.outputs.check import Status, check_node
from nodetally.settings import Loaded
from nodetally.text import listed
from nodetally.verdicts import gaps, without_cordons_of


class Awaited(StrEnum):
    """What to wait for."""

    ALIVE = "alive"
    READY = "ready"
    HEALTHY = "healthy"
    IDLE = "idle"


@with_settings
def wait(
    loaded: Loaded,
    goal: Annotated[
        Awaited,
        typer.Option(
            "--for", help="`/healthz`, `/readyz` or `check` passes; or no job is on a GPU."
        ),
    ] = Awaited.READY,
    owner: Annotated[
        str | None,
        typer.Option(metavar="NAME", help="With `--for healthy`: overlook this owner's cordons."),
    ] = None,
    timeout: Annotated[str, typer.Option(metavar="DURATION", help="Give up after this.")] = "60s",
    url: Url = None,
    local: Local = False,
) -> None:
    """Wait until the node is ready, healthy or idle, as a script for a boot or an upgrade would."""
    if goal is Awaited.ALIVE and local:
        raise RefusedError("only a daemon can be alive; leave out --local")
    if owner is not None and not (owner and goal is Awaited.HEALTHY):
        raise RefusedError("--owner takes a name, and goes with --for healthy")
    give_up = time.monotonic() + seconds("--timeout", timeout)
    status, obstacle = Status.CANNOT_TELL, "no answer"
    while (left := give_up - time.monotonic()) > 0:
        # The reader is made anew each time, since the daemon may start while we wait.
        reader = NodeReader(loaded, url, local)
        try:
            if not (obstacle := _obstacle(reader, goal, owner, left)):
                return
            status = Status.NO
        except CannotTellError as error:
            # A last attempt that the timeout cut short says less than the one before it.
            if time.monotonic() < give_up or status is Status.CANNOT_TELL:
                status, obstacle = Status.CANNOT_TELL, str(error)
        time.sleep(max(min(0.1 if reader.asks_daemon else 1, give_up - time.monotonic()), 0))
    fail(status, f"not {goal} after {timeout}: {obstacle}")


def _obstacle(reader: NodeReader, goal: Awaited, owner: str | None, patience: float) -> str:
    if goal is Awaited.ALIVE:
        return "" if reader.is_alive(patience) else "the poll loop has stalled"
    node = reader.node(min(patience, ANSWER_SECONDS) if reader.asks_daemon else patience)
    if goal is Awaited.READY:
        return ", ".join(gaps(node))
    if goal is Awaited.IDLE:
        return _jobs_on(node)
    status, line = check_node(without_cordons_of(owner, node) if owner else node)
    return line if status else ""


def _jobs_on(node: Node) -> str:
    """A broken device often cannot list its processes, and must not keep a reboot waiting."""
    devices = [device for device in node.devices if device.in_capacity]
    if busy := [d.id for d in devices if d.occupancy is Occupancy.IN_USE or d.pods]:
        return f"in use: {listed(busy)}"
    if unseen := [d.id for d in devices if d.occupancy is None and not d.own_fault]:
        raise CannotTellError(f"the processes of {listed(unseen)} cannot be seen")
    return ""
