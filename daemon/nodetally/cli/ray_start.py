"""`ray-start`."""

from functools import partial
from typing import Annotated

import typer

from nodetally.api import RefusedError
from nodetally.cli.invocation import Local, Url, say, seconds, with_settings
from nodetally.cli.scheduling import Naming, Type, Vendor, ask
from nodetally.outputs import ray, selection
from nodetally.outputs.unenforced import as_enforced
from nodetally.outputs.variables import Ids
from nodetally.schedulers.ray.command import absorb, execute, find_launcher, start_command
from nodetally.settings import Loaded


@with_settings
def ray_start(
    loaded: Loaded,
    context: typer.Context,
    follow: Annotated[
        bool, typer.Option("--follow", help="Stay, and keep the Ray node equal to the map.")
    ] = False,
    drain_timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="The time that tasks get after a fault: 10m."),
    ] = None,
    vendor: Vendor = None,
    type: Type = None,
    ids: Naming = Ids.UUID,
    url: Url = None,
    local: Local = False,
) -> None:
    """Run `ray start` for this node. Other arguments go to Ray; where they clash, they win."""
    if follow and local:
        raise RefusedError("--follow needs the daemon; leave out --local")
    if drain_timeout is not None and not follow:
        raise RefusedError("--drain-timeout has no effect without --follow")
    launcher, plan = find_launcher(), partial(ray.plan, vendor=vendor, type=type, ids=ids)
    if follow:
        from nodetally.cli.following import feed_from
        from nodetally.schedulers.ray.follower import Follower

        selection.check_vendor(vendor)
        limit = seconds("--drain-timeout", "10m" if drain_timeout is None else drain_timeout)
        Follower(feed_from(loaded, url), plan, launcher, context.args, limit).run()
        return
    node = plan(as_enforced(ask(loaded, url, local)))
    command = start_command(launcher, node, absorb(node, context.args))
    for note in node.notes:
        say(note)
    execute(command, node)
