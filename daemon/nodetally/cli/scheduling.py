"""`fit` and `export`."""

import shlex
from datetime import UTC, datetime
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from nodetally.api import Node, RefusedError, wire
from nodetally.cli.invocation import Json, Local, Url, say, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs import fit as fitting
from nodetally.outputs import kubernetes, ray, slurm
from nodetally.outputs.check import Status
from nodetally.outputs.export import Export
from nodetally.outputs.variables import Ids
from nodetally.schedulers.slurm.conf import install
from nodetally.settings import Loaded
from nodetally.text import printable

Vendor = Annotated[str | None, typer.Option(help="Only this vendor's devices.")]
Type = Annotated[str | None, typer.Option(help="Only devices of this type.")]
Naming = Annotated[Ids, typer.Option(help="How a visibility variable names devices.")]
Count = Annotated[str, typer.Option(help="Devices, or a share of one: `2`, `0.4`, `400m`.")]
Types = Annotated[list[str] | None, typer.Option("--type", help="Any of these types.")]
Memory = Annotated[str | None, typer.Option(help="Free memory needed on each device: `20Gi`.")]
Resource = Annotated[str, typer.Option(help="The kind of accelerator.")]

export = typer.Typer(no_args_is_help=True, help="Print the node in a scheduler's own format.")


class _FitFormat(StrEnum):
    TEXT = "text"
    JSON = "json"
    ENV = "env"


@with_settings
def fit(
    loaded: Loaded,
    count: Count = "1",
    types: Types = None,
    vendor: Vendor = None,
    memory: Memory = None,
    resource: Resource = "GPU",
    ids: Naming = Ids.UUID,
    format: Annotated[
        _FitFormat, typer.Option(help="`env` gives shell assignments, for `eval`.")
    ] = _FitFormat.TEXT,
    as_json: Json = False,
    url: Url = None,
    local: Local = False,
) -> None:
    """Say whether a job fits, and on which devices. This is advice: nothing is reserved."""
    if as_json and format is _FitFormat.ENV:
        raise RefusedError("--json and --format env exclude each other")
    demand = fitting.Demand.parse(count, resource, types or (), vendor, memory)
    for note in demand.notes:
        say(note)
    answer = fitting.fit(ask(loaded, url, local), demand, ids)
    if as_json or format is _FitFormat.JSON:
        print(wire.dump(answer, indent=2).decode())
    elif format is _FitFormat.ENV:
        for name, value in answer.env.items():
            print(f"export {name}={shlex.quote(value)}")
        for line in () if answer.fits else ("does not fit", *answer.reasons):
            say(line)
    else:
        lines = [f"fits: {' '.join(answer.devices)}" if answer.fits else "does not fit"]
        lines += [f"{name}={shlex.quote(value)}" for name, value in answer.env.items()]
        print(*map(printable, [*lines, *answer.reasons]), sep="\n")
    if not answer.fits:
        raise typer.Exit(Status.NO if answer.certain else Status.CANNOT_TELL)


@export.command("ray")
@with_settings
def export_ray(
    loaded: Loaded,
    format: Annotated[
        ray.Format, typer.Option(help="Arguments, their variables, both, or KubeRay's fields.")
    ] = ray.Format.SHELL,
    vendor: Vendor = None,
    type: Type = None,
    ids: Naming = Ids.UUID,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print arguments for `ray start`."""
    _print(ray.render(ray.plan(ask(loaded, url, local), vendor, type, ids), format))


@export.command("kubernetes")
@with_settings
def export_kubernetes(
    loaded: Loaded,
    format: Annotated[
        kubernetes.Format, typer.Option(help="A Node Feature Discovery file, or a node patch.")
    ] = kubernetes.Format.NFD,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print node labels and extended resources."""
    _print(kubernetes.render(ask(loaded, url, local), format, datetime.now(UTC)))


@export.command("slurm")
@with_settings
def export_slurm(
    loaded: Loaded,
    format: Annotated[slurm.Format, typer.Option(help="A gres.conf, or JSON.")] = slurm.Format.CONF,
    vendor: Vendor = None,
    shards: Annotated[
        int, typer.Option(min=0, max=slurm.MAX_SHARDS, help="Shards per GPU, for jobs that share.")
    ] = 0,
    node_name: Annotated[
        str | None, typer.Option(metavar="NAME", help="Begin each line with `NodeName=NAME`.")
    ] = None,
    output: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Replace this gres.conf, only on success.")
    ] = None,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print gres.conf, with the node's `Gres=` and `Features=`."""
    if output and format is slurm.Format.JSON:
        raise RefusedError("--output writes a gres.conf; leave out --format json")
    rendered = slurm.render(ask(loaded, url, local), format, vendor, shards, node_name)
    if output:
        install(output, rendered.text)
    _print(rendered)


def ask(loaded: Loaded, url: str | None, local: bool) -> Node:
    """The node, with a warning if it is not real."""
    node = NodeReader(loaded, url, local).node()
    if node.resources.simulated:
        say("these devices are simulated")
    return node


def _print(export: Export) -> None:
    for note in export.notes:
        say(note)
    print(export.text, end="")
