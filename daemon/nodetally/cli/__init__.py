"""The command line. Each command imports its heavy libraries itself, so that `check` is quick."""

import sys
from collections.abc import Callable
from typing import Annotated

import typer

from nodetally import __version__
from nodetally.cli import (
    doctor,
    fleet,
    installing,
    marking,
    ray_start,
    reading,
    scheduling,
    serving,
)
from nodetally.cli.invocation import with_settings

app = typer.Typer(
    name="nodetally",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"nodetally {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    """Which accelerators this node has, and which of them can take work right now.

    With no GPU at hand, try `nodetally show --demo`.

    Exit status: 0 fine, 1 the answer is no, 2 wrong usage or settings, 3 could not tell.
    """


_COMMANDS = {
    "Run": (serving.serve, serving.check_config, installing.install),
    "Ask": (reading.show, reading.check, reading.wait, scheduling.fit, doctor.doctor, fleet.fleet),
    "Operate": (marking.cordon, marking.uncordon, marking.clear, marking.pause, marking.resume),
}
for _panel, _functions in _COMMANDS.items():
    for _function in _functions:
        app.command(rich_help_panel=_panel)(with_settings(_function))
app.command(rich_help_panel="Run")(installing.uninstall)

_export = typer.Typer(no_args_is_help=True, help="Print the node in a scheduler's own format.")
_export.command("ray")(with_settings(scheduling.export_ray))
_export.command("kubernetes")(with_settings(scheduling.export_kubernetes))
_export.command("slurm")(with_settings(scheduling.export_slurm))
app.add_typer(_export, name="export", rich_help_panel="Schedule")
app.command(
    rich_help_panel="Schedule",
    context_settings={"allow_extra_args": True, "ignore_unknown_options": True},
)(with_settings(ray_start.ray_start))


def run() -> None:
    """Run the command on the command line."""
    # Typer builds every command's parser before it reads an argument, so leave it only the one.
    wanted = "".join(sys.argv[1:2])
    if named := [c for c in app.registered_commands if _name(c.callback) == wanted]:
        app.registered_commands, app.registered_groups = named, []
    app(prog_name="nodetally")


def _name(function: Callable[..., object] | None) -> str | None:
    return function.__name__.replace("_", "-") if function else None
