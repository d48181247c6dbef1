"""`doctor`."""

import json
import os
import platform
from dataclasses import asdict

import typer

from nodetally import __version__
from nodetally.api import CannotTellError, RefusedError, wire
from nodetally.cli.invocation import Json, Local, Url, with_settings
from nodetally.cli.reading import node_or_look
from nodetally.operations.reader import NodeReader
from nodetally.outputs.check import Status
from nodetally.settings import Loaded
from nodetally.system.clock import Clock

_COLOURS = {"ok": "green", "note": "yellow", "problem": "bold red"}


@with_settings
def doctor(loaded: Loaded, as_json: Json = False, url: Url = None, local: Local = False) -> None:
    """Find out why the node shows no GPUs, or too few. Exit 1 if there is a problem."""
    import asyncio

    from nodetally.operations.diagnosis import diagnose
    from nodetally.sources.host.source import HostSource

    reader = NodeReader(loaded, url, local)
    if not reader.is_this_host:
        raise RefusedError("doctor looks at the host that it runs on; run it there")
    node = node_or_look(reader)
    host = HostSource(reader.settings, Clock(), publish=lambda *facts: None)
    asyncio.run(host.poll())
    if host.facts is None:
        raise CannotTellError(host.status.problem)
    findings = list(diagnose(node, host.facts, reader.settings, os.environ))
    versions = {
        "nodetally": __version__,
        "python": platform.python_version(),
        "kernel": platform.release(),
    }
    if as_json:
        report = {
            "versions": versions,
            "findings": list(map(asdict, findings)),
            "settings": loaded.settings.shareable(),
        }
        print(json.dumps({**report, "node": wire.as_data(node)}, indent=2))
    else:
        from nodetally.cli import tables

        rows: list[list[object]] = []
        for finding in findings:
            rows.append(
                [tables.text(finding.level, _COLOURS[finding.level]), finding.subject, finding.text]
            )
            rows += [["", "", f"Next: {finding.next_step}"]] if finding.next_step else []
        heading = ", ".join(f"{name} {version}" for name, version in versions.items())
        tables.console().print(tables.text(heading), tables.table("LEVEL SUBJECT FINDING", rows))
    if any(finding.level == "problem" for finding in findings):
        raise typer.Exit(Status.NO)
