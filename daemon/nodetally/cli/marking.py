"""`cordon`, `uncordon`, `clear`, `pause` and `resume`, which leave marks for the daemon."""

from typing import Annotated

import typer

from nodetally.cli.invocation import Url, fail, say, seconds, with_settings
from nodetally.operations import orders
from nodetally.operations.mark_writer import MarkWriter
from nodetally.outputs.check import Status
from nodetally.settings import Loaded

_Target = Annotated[
    str | None,
    typer.Argument(
        metavar="[DEVICE]", help="A PCI address, UUID or serial; none for the whole node."
    ),
]


@with_settings
def cordon(
    loaded: Loaded,
    target: _Target = None,
    reason: Annotated[str, typer.Option(help="Why, for whoever looks next.")] = "",
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="Each owner's cordon stands by itself.")
    ] = None,
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Lift it after this long.")
    ] = None,
    url: Url = None,
) -> None:
    """Stop offering a device, or the whole node. Running jobs are not touched."""
    length = None if duration is None else seconds("--for", duration, 365 * 86400)
    writer = MarkWriter(loaded, url)
    done = orders.cordon(writer, target, reason, owner, length)
    say(writer.confirmed(f"{done} for {duration}" if duration else done))


@with_settings
def uncordon(
    loaded: Loaded,
    target: _Target = None,
    everything: Annotated[bool, typer.Option("--all", help="On every target.")] = False,
    owner: Annotated[
        str | None, typer.Option(metavar="NAME", help="Only this owner's; else every owner's.")
    ] = None,
    url: Url = None,
) -> None:
    """Offer a device, or the node, again."""
    writer = MarkWriter(loaded, url)
    try:
        say(writer.confirmed(orders.uncordon(writer, target, owner, everything=everything)))
    except orders.HeldFromAboveError as error:
        fail(Status.NO, str(error))


@with_settings
def clear(
    loaded: Loaded,
    target: Annotated[
        str | None,
        typer.Argument(
            metavar="[DEVICE|PORT]", help="A device, or a port such as mlx5_1/1; none for all."
        ),
    ] = None,
    forget: Annotated[
        bool, typer.Option("--forget", help="Also start the count of repeated faults anew.")
    ] = False,
    url: Url = None,
) -> None:
    """Forget latched faults, failed self-tests, and cards or ports that were removed on purpose."""
    writer = MarkWriter(loaded, url)
    done, remarks = orders.clear(writer, target, forget=forget)
    for line in (writer.confirmed(done), *remarks):
        say(line)


@with_settings
def pause(
    loaded: Loaded,
    duration: Annotated[
        str,
        typer.Option("--for", metavar="DURATION", help="Resume after this long, or at a reboot."),
    ] = "10m",
    url: Url = None,
) -> None:
    """Let go of every driver, for a reset, a MIG change or an upgrade."""
    length = seconds("--for", duration, most=7 * 86400)
    writer = MarkWriter(loaded, url)
    orders.pause(writer, length)
    steps = "`nodetally resume` ends the pause, and another `nodetally pause` extends it"
    say(writer.confirmed(f"paused for {duration}; {steps}"))


@with_settings
def resume(loaded: Loaded, url: Url = None) -> None:
    """End a pause."""
    writer = MarkWriter(loaded, url)
    orders.resume(writer)
    say(writer.confirmed("resumed"))
