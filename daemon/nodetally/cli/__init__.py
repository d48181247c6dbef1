"""The command line. Only the command that is named is loaded, so that `check` is quick."""

import gc
from importlib import import_module
from typing import Annotated, Any, NamedTuple

import typer
from typer.core import TyperGroup

from nodetally import __version__


class _Command(NamedTuple):
    """A command's module in this package, its panel in the help, and its example's arguments."""

    module: str
    panel: str
    example: str = ""


_GPU = "0000:18:00.0"
_COMMANDS = {
    "serve": _Command("serving", "Run", "--listen 0.0.0.0:24790"),
    "check-config": _Command("serving", "Run", "--config new.toml"),
    "run-checks": _Command("checking", "Run", "scratch"),
    "install": _Command("installing", "Run"),
    "uninstall": _Command("installing", "Run", "--purge"),
    "show": _Command("reading", "Ask", _GPU),
    "events": _Command("events", "Ask", "--job 4711 --since 1w"),
    "check": _Command("checking", "Ask", f"--idle --device {_GPU}"),
    "wait": _Command("waiting", "Ask", "--for healthy --owner upgrade --timeout 10m"),
    "fit": _Command("scheduling", "Ask", "--count 2 --type H100 --memory 60Gi"),
    "doctor": _Command("doctor", "Ask", "--json"),
    "fleet": _Command("fleet", "Ask", "--prometheus http://prometheus:9090 --since 7d"),
    "baseline": _Command("baseline", "Ask", ">> config.toml"),
    "capture": _Command("recording", "Ask", "--anonymous --for 1m --output host.json.gz"),
    "replay": _Command("recording", "Ask", "nvidia-smi-q.txt --dmesg dmesg.txt"),
    "cordon": _Command("marking", "Operate", f"{_GPU} --reason 'fan noise' --for 2h"),
    "uncordon": _Command("marking", "Operate", _GPU),
    "clear": _Command("marking", "Operate", _GPU),
    "pause": _Command("marking", "Operate", "--for 30m"),
    "resume": _Command("marking", "Operate"),
    "repair": _Command("repair", "Operate", f"{_GPU} --dry-run"),
    "self-test": _Command("self_test", "Operate", _GPU),
    "ray-start": _Command("ray_start", "Schedule", "--follow --address=head:6379"),
    "kubernetes": _Command("kubernetes", "Schedule", "--taint"),
    "device-plugin": _Command("kubernetes", "Schedule", "--kubelet-dir /var/lib/kubelet"),
    "slurm": _Command("slurm", "Schedule", "health-check"),
    "export": _Command("scheduling", "Schedule", "slurm --output /etc/slurm/gres.conf"),
}
# What other programs call these things.
_HINTS = {
    "status": "`nodetally show` prints the node, and `nodetally check` prints one line",
    "drain": "`nodetally cordon` stops new work on a device or on the node",
    "undrain": "`nodetally uncordon` offers a device or the node again",
    "reset": "`nodetally repair` resets a card and tests it",
    "version": "run `nodetally --version`",
    "help": "run `nodetally --help`, or `nodetally COMMAND --help`",
}
# The settings' flags that every command's help lists. The others work everywhere too.
_LISTED_EVERYWHERE = ("config", "set")
_PASSING_ON = {"allow_extra_args": True, "ignore_unknown_options": True}


class _OnDemand(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] in _HINTS:
            ctx.fail(f"No such command {args[0]!r}; {_HINTS[args[0]]}.")
        commands = typer.Typer(rich_markup_mode="markdown")
        # Imports make many objects and no garbage, and searching them would slow every command.
        gc.disable()
        for name in args[:1] if args and args[0] in _COMMANDS else _COMMANDS:
            _add(commands, name)
        # Frozen objects are not searched later either, nor as the process exits.
        if not gc.get_freeze_count():
            gc.freeze()
        gc.enable()
        self.commands = typer.main.get_group(commands).commands
        _tidy_help(self, ctx, [])
        return super().parse_args(ctx, args)


def _tidy_help(command: Any, context: Any, words: list[str]) -> None:
    """Give each page an example, and leave out what would crowd it."""
    hides_settings = False
    for parameter in command.get_params(context):
        if getattr(parameter, "is_flag", False):
            # A switch takes no value, so the help should show none.
            parameter.metavar = ""
        if getattr(parameter, "rich_help_panel", None) == "Settings" and words != ["serve"]:
            parameter.hidden, hides_settings = parameter.name not in _LISTED_EVERYWHERE, True
    if words:
        example = _COMMANDS[words[0]].example if len(words) == 1 else ""
        command.epilog = f"Example: `{' '.join(['nodetally', *words, example]).strip()}`"
        if hides_settings:
            command.epilog += "\n\nThe flags of `nodetally serve --help` work here too."
    for name, below in getattr(command, "commands", {}).items():
        _tidy_help(below, context, [*words, name])


def _add(commands: typer.Typer, name: str) -> None:
    module, panel, _ = _COMMANDS[name]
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

    With no GPU at hand, try `nodetally show --demo`. The packages have the manual in
    /opt/nodetally/share/doc.

    Exit status: 0 fine, 1 the answer is no, 2 wrong usage or settings, 3 could not tell.
    """
