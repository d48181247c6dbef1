"""The command line. Only the command that is named is loaded, so that `check` is quick."""

import gc
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from nodetally import __version__

# Each command's module in this package, and its panel in the help.
_COMMANDS = {
    "serve": ("serving", "Run"),
    "check-config": ("serving", "Run"),
    "run-checks": ("checking", "Run"),
    "install": ("installing", "Run"),
    "uninstall": ("installing", "Run"),
    "show": ("reading", "Ask"),
    "events": ("events", "Ask"),
    "check": ("checking", "Ask"),
    "wait": ("reading", "Ask"),
    "fit": ("scheduling", "Ask"),
    "doctor": ("doctor", "Ask"),
    "fleet": ("fleet", "Ask"),
    "baseline": ("baseline", "Ask"),
    "capture": ("recording", "Ask"),
    "replay": ("recording", "Ask"),
    **dict.fromkeys(("cordon", "uncordon", "clear", "pause", "resume"), ("marking", "Operate")),
    "repair": ("repair", "Operate"),
    "self-test": ("self_test", "Operate"),
    "ray-start": ("ray_start", "Schedule"),
    "kubernetes": ("kubernetes", "Schedule"),
    "device-plugin": ("kubernetes", "Schedule"),
    "slurm": ("slurm", "Schedule"),
    "export": ("scheduling", "Schedule"),
}
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


class _OnDemand(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        commands = typer.Typer(rich_markup_mode="markdown")
        # Imports make many objects and no garbage, and searching them would slow every command.
        gc.disable()
        for name in args[:1] if args and args[0] in _COMMANDS else _COMMANDS:
            _add(commands, name)
        gc.enable()
        self.commands = typer.main.get_group(commands).commands
        _hide_types_of_switches(self, ctx)
        return super().parse_args(ctx, args)


def _hide_types_of_switches(command: Any, context: Any) -> None:
    """A switch takes no value, so the help should show none."""
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            parameter.metavar = ""
    for below in getattr(command, "commands", {}).values():
        _hide_types_of_switches(below, context)


def _add(commands: typer.Typer, name: str) -> None:
    module, panel = _COMMANDS[name]
    found = getattr(import_module(f"{__name__}.{module}"), name.replace("-", "_"))
    if isinstance(found, typer.Typer):
        commands.add_typer(found, name=name, rich_help_panel=panel)
    else:
        context = _PASSING_ON if name == "ray-start" else None
        commands.command(name, rich_help_panel=panel, context_settings=context)(found)


app = typer.Typer(
    name="nodetally",
    cls=_OnDemand,
    no_args_is_help=True,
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
