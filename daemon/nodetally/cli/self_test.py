"""`self-test`."""

from typing import Annotated

import typer

from nodetally.api import CannotTellError, RefusedError
from nodetally.cli.invocation import Url, say, seconds, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.operations.self_test import DEADLINES_PER_STEP, Tester, record
from nodetally.outputs import selection
from nodetally.outputs.check import Status
from nodetally.settings import Loaded
from nodetally.text import printable
from nodetally_probes.vendors import quirks_of

_UNDECIDED = {"unknown", "aborted"}
_WORDS = {"passed": "passed", "faulty": "FAILED", **dict.fromkeys(_UNDECIDED, "could not tell")}


@with_settings
def self_test(
    loaded: Loaded,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[DEVICE]", help="A PCI address, UUID or serial; none for all."),
    ] = None,
    timeout: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="For each step; else six times `deadline`."),
    ] = None,
    url: Url = None,
) -> None:
    """Open a CUDA context on idle devices, and write and read back memory. A fault withdraws."""
    settings, reader = loaded.settings, NodeReader(loaded, url)
    if not reader.is_this_host or settings.demo:
        raise RefusedError("self-test works on the real devices of the host that it runs on")
    deadlines = settings.init_deadline, DEADLINES_PER_STEP * settings.deadline
    if timeout is not None:
        deadlines = (limit := seconds("--timeout", timeout)), limit
    node = reader.look()
    if not (devices := selection.named(node, [target] if target else [])):
        raise CannotTellError("there is no device to test")
    # Beside devices that have a test, those that have none leave the exit status alone.
    testable = {d.id for d in devices if quirks_of(d.probe).self_test}
    outcomes: list[str] = []
    tester = Tester(reader.look, node, *deadlines)
    for device in devices:
        result = tester.judge(device)
        print(printable(f"{device.id} {_WORDS[result.outcome]}: {result.message}"), flush=True)
        if device.id in testable or not testable:
            outcomes.append(result.outcome)
        try:
            if done := record(result, device, node, loaded, url):
                say(done)
        except (RefusedError, CannotTellError) as error:
            say(f"the map does not show this result: {error}")
            outcomes.append("unknown")
    if "faulty" in outcomes:
        raise typer.Exit(Status.NO)
    if _UNDECIDED.intersection(outcomes):
        raise typer.Exit(Status.CANNOT_TELL)
