"""`check` and `run-checks`."""

import json
from typing import Annotated

import typer

from nodetally.api import CannotTellError, CheckResult, CheckState, RefusedError
from nodetally.cli.invocation import Json, Local, Url, say, seconds, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs import selection
from nodetally.outputs.asking import ANSWER_SECONDS
from nodetally.outputs.check import Check, Status, as_data, check_node
from nodetally.outputs.settling import IDLE_SECONDS, once_settled
from nodetally.settings import Loaded
from nodetally.text import printable, suggest
from nodetally.verdicts import with_devices


@with_settings
def check(
    loaded: Loaded,
    idle: Annotated[
        bool, typer.Option("--idle", help="Also exit 1 for a process or leftover memory.")
    ] = False,
    devices: Annotated[
        list[str] | None,
        typer.Option("--device", metavar="DEVICE", help="Judge only these devices, and the node."),
    ] = None,
    as_json: Json = False,
    timeout: Annotated[
        str | None,
        typer.Option(
            metavar="DURATION",
            help=f"Give up after this long: {ANSWER_SECONDS:g}s, or {IDLE_SECONDS}s with --idle.",
        ),
    ] = None,
    url: Url = None,
    local: Local = False,
) -> None:
    """Print one line. Exit 0 if the node is fit, 1 if it should be drained, 3 if unknown."""
    default = IDLE_SECONDS if idle else ANSWER_SECONDS
    patience = default if timeout is None else seconds("--timeout", timeout)
    reader, names, node = NodeReader(loaded, url, local), devices or (), None
    try:
        node = once_settled(reader, names, patience) if idle else reader.node(patience)
        chosen = selection.named(node, names)
        node = with_devices(node, chosen) if names else node
        result = check_node(node, chosen if idle else ())
    except CannotTellError as error:
        result = Check(Status.CANNOT_TELL, printable(f"UNKNOWN: {error}"))
    print(json.dumps(as_data(result, node), indent=2) if as_json else result.line)
    raise typer.Exit(result.status)


@with_settings
def run_checks(
    loaded: Loaded,
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[NAME]...", help="None for all of them.")
    ] = None,
) -> None:
    """Run the site checks once, and tell no daemon. Exit 1 for a critical one, 3 for an unknown."""
    import asyncio

    from nodetally.sources.checks.source import CheckSource
    from nodetally.system.capabilities import withhold_syslog_from_children
    from nodetally.system.clock import Clock

    withhold_syslog_from_children()
    checks = loaded.settings.checks
    for name in names or ():
        if name not in checks:
            raise RefusedError(f"there is no check {name!r}; {suggest(name, checks)}")
    if not checks:
        say("the settings have no [checks.NAME] table")
    results: list[CheckResult] = []
    for name in names or checks:
        source = CheckSource(name, checks[name], Clock(), publish=lambda *facts: None)
        asyncio.run(source.run(once=True))
        results.append(result := source.result)
        print(": ".join(filter(None, (name, result.state, result.message))), flush=True)
    states = {result.state for result in results}
    if CheckState.CRITICAL in states:
        raise typer.Exit(Status.NO)
    if CheckState.UNKNOWN in states:
        raise typer.Exit(Status.CANNOT_TELL)
