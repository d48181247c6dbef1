"""`fleet`: questions about many nodes, which Prometheus answers."""

import contextlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from nodetally.api import CannotTellError, wire
from nodetally.cli.invocation import Json, say, with_settings
from nodetally.cli.scheduling import Memory, Resource, Types, Vendor
from nodetally.client.transport import Transport
from nodetally.outputs.check import Status
from nodetally.outputs.fit import Demand
from nodetally.outputs.fleet import METRICS, Fleet, Series, survey
from nodetally.settings import Loaded
from nodetally.system.credentials import client_context, client_token
from nodetally.text import listed

_TIMEOUT_SECONDS = 30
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
    demand = Demand.parse(count or "1", resource, types or (), vendor, memory) if wanted else None
    for note in demand.notes if demand else ():
        say(note)
    token = client_token(prometheus_token_file)
    transport = Transport(prometheus, token, client_context(prometheus, loaded.settings, False))

    def query(expression: str) -> list[Series]:
        try:
            reply = transport.get("/api/v1/query", {"query": expression}, _TIMEOUT_SECONDS)
        except CannotTellError as error:
            raise CannotTellError(f"Prometheus cannot be reached: {error}") from None
        return _rows(reply.status, reply.body)

    with contextlib.closing(transport):
        series, down = query(_SERIES), query(_DOWN % json.dumps(job))
    if not series and not down:
        raise CannotTellError(
            "Prometheus answered, but has no nodetally series; does it scrape them?"
        )
    result = survey(series, down, demand)
    if as_json:
        print(wire.dump(result, indent=2).decode())
    else:
        _print(result)
    if result.fits == ():
        raise typer.Exit(Status.NO)


def _rows(status: int, body: bytes) -> list[Series]:
    try:
        reply = json.loads(body)
        if reply["status"] == "success":
            return [
                Series(dict(row["metric"]), float(row["value"][1]))
                for row in reply["data"]["result"]
            ]
        cause = reply["error"]
    except (ValueError, LookupError, TypeError):
        cause = body[:200].decode(errors="replace").strip()
    raise CannotTellError(f"Prometheus replied with an error ({status}): {cause}")


def _print(result: Fleet) -> None:
    from nodetally.cli import tables

    console = tables.console()

    def section(title: str, headings: str, rows: Sequence[Sequence[object]]) -> None:
        console.print(tables.text(title + ("" if rows else ": none"), "bold"))
        console.print(*[tables.table(headings, rows)] * bool(rows), "", sep="")

    totals = [[t.vendor, t.type, t.capacity, t.allocatable] for t in result.totals]
    section(f"Devices of {result.nodes} node(s)", "VENDOR TYPE CAPACITY> ALLOCATABLE>", totals)
    for title, troubles in (("Devices that are out", result.out), ("Degraded", result.degraded)):
        rows = [
            [t.node, t.device, t.health, ", ".join(t.reasons) + f": {t.note}" * bool(t.note)]
            for t in troubles
        ]
        section(title, "NODE DEVICE HEALTH REASONS", rows)
    drivers = [[d.vendor, d.version, len(d.nodes), listed(d.nodes)] for d in result.drivers]
    section("Drivers", "VENDOR VERSION NODES> NAMES", drivers)
    section("Nodes down or stale", "NODE STATE", [[s.node, s.state] for s in result.down_or_stale])
    if result.fits is not None:
        fits = [[c.node, c.instance, " ".join(c.devices)] for c in result.fits]
        section("Nodes that fit", "NODE INSTANCE DEVICES", fits)
