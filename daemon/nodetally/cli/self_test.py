"""`self-test`."""

import secrets
from dataclasses import replace
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Device, Node, RefusedError
from nodetally.cli.invocation import Url, say, seconds, with_settings
from nodetally.cli.mark_writer import MarkWriter
from nodetally.cli.reader import NodeReader
from nodetally.outputs import selection
from nodetally.outputs.check import Status
from nodetally.settings import Loaded
from nodetally.sources.host.machine import identify
from nodetally.sources.self_test import Tester
from nodetally.state import marks
from nodetally.state.records import Mark
from nodetally.text import printable
from nodetally_probes.api.self_test import SelfTestResult
from nodetally_probes.vendors import quirks_of

_WORDS = {"passed": "passed", "faulty": "FAILED", "unknown": "could not tell"}
# Opening a context takes far longer than any query does.
_DEADLINES_PER_STEP = 6


@with_settings
def self_test(
    loaded: Loaded,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[DEVICE]", help="An id, UUID or serial; none for all."),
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
    deadlines = settings.init_deadline, _DEADLINES_PER_STEP * settings.deadline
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
            _record(result, device, node, loaded, url)
        except (RefusedError, CannotTellError) as error:
            say(f"the map does not show this result: {error}")
            outcomes.append("unknown")
    if "faulty" in outcomes:
        raise typer.Exit(Status.NO)
    if "unknown" in outcomes:
        raise typer.Exit(Status.CANNOT_TELL)


def _record(
    result: SelfTestResult, device: Device, node: Node, loaded: Loaded, url: str | None
) -> None:
    card = (node.find(device.parent or device.id) or device).uuid
    earlier = [
        mark
        for mark in marks.read(loaded.settings.state_folder).of("selftest")
        if mark.uuid == device.uuid or (mark.card == card and not node.find(mark.uuid or ""))
    ]
    if result.outcome == "faulty":
        boot_id = identify(loaded.settings.host_root).boot_id
        mark = Mark("selftest", secrets.token_hex(8), device.id, device.uuid, result.message)
        (writer := MarkWriter(loaded, url)).put(replace(mark, boot_id=boot_id, card=card))
        writer.report(f"{device.id} has the reason self_test_failed")
    elif result.outcome == "passed" and earlier:
        (writer := MarkWriter(loaded, url)).remove(earlier)
        writer.report(f"the earlier failure of {device.id} is lifted")
