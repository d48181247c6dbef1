"""What every command shares: the settings' flags, messages, and errors as exit statuses."""

import contextlib
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NoReturn

import typer

from nodetally.api import CannotTellError, RefusedError
from nodetally.api.quantity import parse_duration
from nodetally.outputs.check import Status
from nodetally.settings import Loaded, SettingsError, load
from nodetally.text import printable

Url = Annotated[str | None, typer.Option(help="Ask the daemon at this URL.")]
Local = Annotated[bool, typer.Option("--local", help="Probe this host; ask no daemon.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

# Settings that have a flag of their own. `--set` reaches all.
_FLAGS: dict[str, tuple[Any, str, str]] = {
    "config": (
        Path,
        "FILE",
        "The TOML file; else $NODETALLY_CONFIG or /etc/nodetally/config.toml.",
    ),
    "listen": (str, "HOST:PORT", "Where the daemon listens."),
    "interval": (str, "DURATION", "Time between polls."),
    "deadline": (str, "DURATION", "Time for one call into the driver."),
    "init_deadline": (str, "DURATION", "Time for a library to open."),
    "max_age": (str, "DURATION", "Older data is stale."),
    "keep_open": (bool, "", "Hold libraries open between polls."),
    "scope": (str, "host|cgroup", "Whose CPUs and memory to report."),
    "host_root": (str, "FOLDER", "Read sys/, proc/ and dev/ below this."),
    "state_dir": (str, "FOLDER", "Where state and marks are kept."),
    "exclude": (list[str], "DEVICE", "A UUID or PCI address not to offer."),
    "token_file": (str, "FILE", "The bearer token to ask for, or to send."),
    "demo": (bool, "", "Simulate a node with six GPUs."),
    "set": (list[str], "KEY=VALUE", "Any setting, as in `limits.GPU=400m`."),
}


def say(message: str) -> None:
    """Tell the person at the terminal. Standard output is for data."""
    print(f"nodetally: {printable(message)}", file=sys.stderr)


def fail(status: Status, *messages: str) -> NoReturn:
    """Say why, and exit."""
    for message in messages:
        say(message)
    raise typer.Exit(status)


def seconds(flag: str, text: str, most: float = 30 * 86400, *, or_zero: bool = False) -> float:
    """A flag's duration."""
    try:
        amount = parse_duration(text)
    except ValueError as error:
        raise RefusedError(f"{flag}: {error}") from None
    if amount > most or not (amount or or_zero):
        raise RefusedError(f"{flag}: {text} is not above 0 and at most {most / 86400:g} days")
    return amount


@contextlib.contextmanager
def exit_statuses() -> Iterator[None]:
    """Turn our errors into messages and exit statuses."""
    try:
        yield
    except (SettingsError, RefusedError) as error:
        fail(Status.USAGE, *error.args)
    except CannotTellError as error:
        fail(Status.CANNOT_TELL, str(error))


def with_settings(function: Callable[..., None]) -> Callable[..., None]:
    """Give a command the settings' flags in place of its first parameter, a `Loaded`."""

    @functools.wraps(function)
    def command(**arguments: Any) -> None:
        given = {name: arguments.pop(name) for name in _FLAGS}
        with exit_statuses():
            function(_load(given), **arguments)

    own = list(inspect.signature(function).parameters.values())[1:]
    parameters = own + [_parameter(name, *details) for name, details in _FLAGS.items()]
    command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return command


def _parameter(name: str, kind: Any, metavar: str, help: str) -> inspect.Parameter:
    option = typer.Option(metavar=metavar or None, help=help, rich_help_panel="Settings")
    return inspect.Parameter(
        name,
        inspect.Parameter.KEYWORD_ONLY,
        default=None,
        annotation=Annotated[kind | None, option],
    )


def _load(given: dict[str, Any]) -> Loaded:
    config, assignments = given.pop("config"), given.pop("set") or ()
    flags: list[tuple[tuple[str, ...], object, str]] = []
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SettingsError(f"--set: {assignment!r} is not KEY=VALUE")
        # Labels and products have dots in their names; only two tables have tables of their own.
        depth = 2 if key.startswith(("probes.", "checks.")) else 1
        flags.append((tuple(key.split(".", depth)), value, "--set"))
    for name, value in given.items():
        if value is not None and value != []:
            joined = ",".join(value) if isinstance(value, list) else value
            flags.append(((name,), joined, f"--{name.replace('_', '-')}"))
    return load(config, os.environ, flags)
