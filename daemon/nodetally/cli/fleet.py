"""`fleet`: questions about many nodes, which Prometheus answers."""

import contextlib
import json
import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nodetally.api import CannotTellError, RefusedError, wire
from nodetally.cli.invocation import Json, say, seconds, with_settings
from nodetally.cli.scheduling import Memory, Resource, Types, Vendor
from nodetally.client.transport import Transport
from nodetally.operations.prometheus import Prometheus
from nodetally.outputs.check import Status
from nodetally.outputs.fit import Demand
from nodetally.outputs.fleet import METRICS, Fleet, survey
from nodetally.outputs.losses import Losses, Window, losses
from nodetally.settings import Loaded
from nodetally.system.credentials import client_context, client_token
from nodetally.text import listed
from nodetally.times import spoken

_NO_SERIES = "Prometheus answered, but has no nodetally series; does it scrape them?"
_SERIES = f'{{__name__=~"nodetally_({"|".join(METRICS)})"}}'
# A target that is down has no series of ours, so it is known by its past or by its job's name.
_DOWN = (
    "(up == 0) * on (job, instance) group_left (node_name)"
    " topk by (job, instance) (1, last_over_time(nodetally_node_info[1d]))"
    " or on (job, instance) up{job=%s} == 0"
)


@with_settings
def fleet(
    loaded: Loaded,
    prometheus: Annotated[str, typer.Option(metavar="URL", help="The Prometheus to ask.")],
    since: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="Show what faults have cost in this time."),
    ] = None,
    count: Annotated[str | None, typer.Option(help="List the nodes that fit this many.")] = None,
    types: Types = None,
    vendor: Vendor = None,
    memory: Memory = None,
    resource: Resource = "GPU",
    job: Annotated[
        str, typer.Option(help="The scrape job, for nodes never seen up.")
    ] = "nodetally",
    prometheus_token_file: Annotated[Path | None, typer.Option(help="Its bearer token.")] = None,
    as_json: Json = False,
) -> None:
    """Show the fleet's totals, what is out or degraded and why, and which nodes fit a job."""
    wanted = count or types or vendor or memory or resource != "GPU"
    if wanted and since is not None:
        raise RefusedError("--since tells of the past, and cannot be given with a job to fit")
    length = None if since is None else seconds("--since", since, most=366 * 86400)
    demand = Demand.parse(count or "1", resource, types or (), vendor, memory) if wanted else None
    for note in demand.notes if demand else ():
        say(note)
    token = client_token(prometheus_token_file)
    transport = Transport(prometheus, token, client_context(prometheus, loaded.settings, False))

    server = Prometheus(transport)
    with contextlib.closing(transport):
        if length is not None:
            _show_losses(server, length, job, as_json)
            return
        series, down = server.now(_SERIES), server.now(_DOWN % json.dumps(job))
    if not series and not down:
        raise CannotTellError(_NO_SERIES)
    result = survey(series, down, demand)
    if as_json:
        print(wire.dump(result, indent=2).decode())
    else:
        _print(result)
    if result.fits == ():
        raise typer.Exit(Status.NO)


def _show_losses(server: Prometheus, length: float, job: str, as_json: bool) -> None:
    window = Window.before(int(time.time()), length)
    seen = server.now(f"last_over_time(nodetally_node_info[{math.ceil(length)}s])")
    if not seen:
        raise CannotTellError(_NO_SERIES)
    names = {row.labels.get("instance", ""): row.labels.get("node_name", "") for row in seen}
    # The job that was named may be absent, so those in which our series were seen count too.
    jobs = {job, *(row.labels.get("job", "") for row in seen)}
    ups = " or ".join(f"up{{job={json.dumps(name)}}}" for name in sorted(jobs))
    result = losses(server.over, window, f"max by (instance) ({ups}) == 0", names)
    if as_json:
        print(wire.dump(result, indent=2).decode())
    else:
        _print_losses(result)


def _print_losses(result: Losses) -> None:
    print(
        f"{result.lost_gpu_hours:.1f} GPU-hours were lost from {result.since} to {result.until}\n"
    )
    for title, some in (("Out", result.lost), ("Good, on a node that was out", result.stranded)):
        rows = [[loss.cause, f"{loss.gpu_hours:.1f}", loss.devices] for loss in some]
        _section(title, "CAUSE GPU-HOURS> CARDS>", rows)
    times = result.time_to_repair
    lengths = (times.median_seconds, times.p90_seconds, times.longest_seconds)
    row = [times.repaired, *(n and spoken(n) for n in lengths), times.still_out]
    _section("Time to repair", "REPAIRED> MEDIAN> 90%> LONGEST> STILL-OUT>", [row])
    cards = [[c.node, c.device, c.serial, c.faults] for c in result.repeat_offenders]
    _section("Cards that keep failing", "NODE DEVICE SERIAL FAULTS-IN-30-DAYS>", cards)
    if result.unscraped_node_hours:
        print(f"Not counted: {result.unscraped_node_hours:.1f} node-hours with no scrape")


def _section(title: str, headings: str, rows: Sequence[Sequence[object]]) -> None:
    from nodetally.cli import tables

    console = tables.console()
    console.print(tables.text(title + ("" if rows else ": none"), "bold"))
    if rows:
        console.print(tables.table(headings, rows))
    console.print()


def _print(result: Fleet) -> None:
    totals = [[t.vendor, t.type, t.capacity, t.allocatable] for t in result.totals]
    _section(f"Devices of {result.nodes} node(s)", "VENDOR TYPE CAPACITY> ALLOCATABLE>", totals)
    for title, troubles in (("Devices that are out", result.out), ("Degraded", result.degraded)):
        rows = [
            [t.node, t.device, t.health, ": ".join(filter(None, (", ".join(t.reasons), t.note)))]
            for t in troubles
        ]
        _section(title, "NODE DEVICE HEALTH REASONS", rows)
    drivers = [[d.vendor, d.version, len(d.nodes), listed(d.nodes)] for d in result.drivers]
    _section("Drivers", "VENDOR VERSION NODES> NAMES", drivers)
    _section("Nodes down or stale", "NODE STATE", [[s.node, s.state] for s in result.down_or_stale])
    if result.fits is not None:
        fits = [[c.node, c.instance, " ".join(c.devices)] for c in result.fits]
        _section("Nodes that fit", "NODE INSTANCE DEVICES", fits)
