"""`capture` and `replay`."""

import asyncio
import contextlib
import json
import os
import socket
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Annotated, BinaryIO

import typer

from nodetally.api import CannotTellError, RefusedError
from nodetally.cli import tables
from nodetally.cli.invocation import Json, say, seconds, with_settings
from nodetally.cli.reading import shown
from nodetally.operations.reader import NodeReader
from nodetally.outputs.check import check_node
from nodetally.outputs.ticket import events_counted
from nodetally.recordings import capture as capturing
from nodetally.recordings import inputs, summary
from nodetally.recordings import replay as replaying
from nodetally.recordings.added_log import with_log
from nodetally.recordings.anonymous import anonymous as made_anonymous
from nodetally.recordings.recording import Recording, packed
from nodetally.settings import Loaded
from nodetally_probes.linux.sysfs import read_text

_LONGEST_SECONDS = 3600


@with_settings
def capture(
    loaded: Loaded,
    output: Annotated[
        Path, typer.Option(metavar="FILE", help="The file to write, such as host.json.gz.")
    ],
    duration: Annotated[
        str | None,
        typer.Option("--for", metavar="DURATION", help="Keep polling for this long, up to 1h."),
    ] = None,
    anonymous: Annotated[
        bool, typer.Option("--anonymous", help="Replace names, serials and UUIDs.")
    ] = False,
) -> None:
    """Write one file that describes this host, for `replay`, a bug report or a vendor's ticket."""
    if (length := seconds("--for", duration) if duration is not None else 0) > _LONGEST_SECONDS:
        raise RefusedError(f"--for: {duration} is longer than 1h")
    reader = NodeReader(loaded)
    # A wrong path should not be found out after an hour.
    _write(output, b"", "ab")
    recording = asyncio.run(capturing.capture(reader.settings, os.environ, length))
    with contextlib.suppress(CannotTellError, RefusedError):
        if reader.asks_daemon:
            recording = capturing.with_daemon(recording, reader.ask(), reader.settings)
    if anonymous:
        kernels = read_text(reader.settings.host_root / "proc/sys/kernel/hostname") or ""
        recording = made_anonymous(recording, (kernels, socket.gethostname()))
    recording = replace(recording, summary=summary.summary(recording))
    _write(output, content := packed(recording), "wb")
    for item in recording.untold:
        say(f"the capture cannot tell: {item}")
    if anonymous:
        say("the names in the file, such as the node's, are made up")
    say(f"wrote {output} ({len(content) // 1024 + 1} KiB). {recording.summary[1]}")


def _write(path: Path, content: bytes, mode: str) -> None:
    try:
        with path.open(mode) as file:
            file.write(content)
    except OSError as error:
        raise RefusedError(f"{path} cannot be written: {error.strerror}") from None


@with_settings
def replay(
    loaded: Loaded,
    file: Annotated[
        typer.FileBinaryRead,
        typer.Argument(
            metavar="FILE",
            help="A capture, `nvidia-smi -q` as text or XML, an NVIDIA bug report or a kernel log.",
        ),
    ],
    dmesg: Annotated[
        typer.FileBinaryRead | None,
        typer.Option(metavar="FILE", help="The same host's kernel log."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Print what `show` would on the host of a recording, and exit as `check` would there.

    This host's own settings do not apply. Flags such as `--set policy.power_brake=unhealthy` do.
    """
    with _blaming(file):
        recording = inputs.read_recording(file)
    if dmesg:
        with _blaming(dmesg):
            recording = with_log(recording, inputs.read_log(dmesg))
    flagged = {keys[0] for keys, origin in loaded.origins.items() if origin.startswith("--")}
    overrides = {
        name: value for name, value in loaded.settings.shareable().items() if name in flagged
    }
    with _blaming(file):
        replayed = replaying.replay(recording, overrides)
    for warning in replayed.node.warnings:
        say(warning)
    if as_json:
        about = {
            "kind": recording.kind,
            "time": summary.when(recording),
            "version": recording.version,
            "anonymous": recording.is_anonymous,
            "cannot_tell": replayed.untold,
            "daemon_said": summary.daemons_verdict(recording),
        }
        print(json.dumps(shown(replayed.node) | {"recording": about}, indent=2))
    else:
        _print(recording, replayed)
    raise typer.Exit(check_node(replayed.node).status)


def _print(recording: Recording, replayed: replaying.Replayed) -> None:
    console, node = tables.console(), replayed.node
    console.print(
        tables.text(summary.heading(recording), "bold yellow"), tables.overview(node), sep="\n"
    )
    counted = [
        f"{device.id}: {text}" for device in node.devices if (text := events_counted(device))
    ]
    said = filter(None, [summary.daemons_verdict(recording)])
    sections = {
        "Events counted": counted,
        "The daemon on that host said": list(said),
        "The recording cannot tell": replayed.untold,
    }
    for title, lines in sections.items():
        if lines:
            parts = (tables.text(f"  {line}") for line in lines)
            console.print("", tables.text(title, "bold"), *parts, sep="\n")


@contextlib.contextmanager
def _blaming(file: BinaryIO) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError) as error:
        raise RefusedError(f"{file.name}: {error}") from None
