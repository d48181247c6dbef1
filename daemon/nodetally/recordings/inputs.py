"""From a file that someone has sent to a recording. Each ValueError here names the cause."""

import gzip
import io
import json
import re
import zlib
from dataclasses import replace
from pkgutil import resolve_name
from typing import BinaryIO

from pydantic import ValidationError

from nodetally.api import wire
from nodetally.recordings import dmesg
from nodetally.recordings.added_log import BOOT_ID, cards_in, with_log
from nodetally.recordings.recording import (
    CAPTURE,
    FORMAT,
    MAX_BYTES,
    Poll,
    Recording,
    Sighting,
)
from nodetally_probes.api import ProbeState
from nodetally_probes.api.snapshot import ToolOutput
from nodetally_probes.vendors import all_vendors

_HOST = Recording(
    kind="",
    settings={"node": "unnamed", "container": False},
    files=(Sighting(0, "proc/sys/kernel/random/boot_id", "text", BOOT_ID),),
    untold=(
        "the host's name, CPUs, memory and network ports, and other vendors' devices",
        "what a daemon would remember, such as a card that has since left the bus",
    ),
)
# A bug report quotes the journals of earlier boots too. Only this section is from the last boot.
_BUG_REPORT = re.compile(r"^_{40,}\s+dmesg:$(.*?)(?=^_{40,}$|\Z)", re.MULTILINE | re.DOTALL)
_KINDS = "a capture, the output of `nvidia-smi -q`, an NVIDIA bug report or a kernel log"


def read_recording(file: BinaryIO) -> Recording:
    """A capture, or a text with a vendor's snapshot, a kernel log or both."""
    text = _text(file)
    if re.match(r'\s*\{\s*"', text):
        return _capture(text)
    log = _log(text)
    try:
        found = _snapshot(text)
    except ValueError as error:
        # Where the driver is broken, the log is all that a bug report has to say.
        if not (log and any(cards_in(log))):
            raise
        return with_log(replace(_HOST, untold=(*_HOST.untold, f"more, as {error}")), log)
    if found is None and log is None:
        raise ValueError(f"it is not {_KINDS}")
    recording = _of_snapshot(*found) if found else _HOST
    if log is None:
        return replace(recording, untold=(*recording.untold, "the kernel log; --dmesg adds one"))
    return with_log(recording, log)


def read_log(file: BinaryIO) -> list[dmesg.Line]:
    """A kernel log, by itself or in a bug report."""
    if (log := _log(_text(file))) is None:
        raise ValueError("it is not a kernel log as `dmesg` or `journalctl -k` prints it")
    return log


def _text(file: BinaryIO) -> str:
    content = file.read(MAX_BYTES + 1)
    try:
        if content.startswith(b"\x1f\x8b") and len(content) <= MAX_BYTES:
            with gzip.open(io.BytesIO(content)) as unpacked:
                content = unpacked.read(MAX_BYTES + 1)
    except EOFError:
        raise ValueError("it is cut short: its gzip data ends early") from None
    except (OSError, zlib.error) as error:
        raise ValueError(f"its gzip data is damaged: {error}") from None
    if len(content) > MAX_BYTES:
        raise ValueError(f"it is larger than {MAX_BYTES >> 20} MiB, unpacked")
    if not content.strip():
        raise ValueError("it is empty")
    # A log may hold a few NULs from a crash. UTF-16 and archives are full of them.
    if content[:512].count(0) > len(content[:512]) // 4:
        raise ValueError(f"it is not text in UTF-8; give {_KINDS}")
    # Text that was copied from a web page or a mail may hold non-breaking spaces.
    return content.decode("utf-8-sig", errors="replace").replace("\r\n", "\n").replace("\xa0", " ")


def _capture(text: str) -> Recording:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its JSON is cut short or damaged: {error}") from None
    if data.get("kind") != CAPTURE:
        raise ValueError("it is JSON, but not from `nodetally capture`")
    if data.get("format") != FORMAT:
        raise ValueError(f"it has format {data.get('format')!r:.20}; upgrade nodetally to read it")
    try:
        return wire.parse(text.encode(), Recording)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"]))
        raise ValueError(f"it is damaged at {where:.100}: {first['msg']}") from None


def _log(text: str) -> list[dmesg.Line] | None:
    if "Start of NVIDIA bug report" in text:
        return dmesg.read_lines(section[1]) if (section := _BUG_REPORT.search(text)) else None
    if (lines := dmesg.read_lines(text)) is not None:
        return lines
    # `dmesg -t` prints no times, and people paste single lines without them.
    bare = [dmesg.Line(line, None, None) for line in text.splitlines()]
    return bare if any(cards_in(bare)) else None


def _snapshot(text: str) -> tuple[str, ToolOutput] | None:
    for name, vendor in all_vendors().items():
        if vendor.quirks.read_snapshot and (
            found := resolve_name(vendor.quirks.read_snapshot)(text)
        ):
            return name, found
    return None


def _of_snapshot(vendor: str, snapshot: ToolOutput) -> Recording:
    files = list(_HOST.files)
    for card in snapshot.cards:
        folder = f"sys/bus/pci/devices/{card.address}"
        ids = {"vendor": card.vendor, "device": card.device, "class": card.kind << 8}
        files += (Sighting(0, f"{folder}/{name}", "text", hex(id)) for name, id in ids.items())
        files.append(Sighting(0, f"{folder}/driver", "link", card.driver))
    return replace(
        _HOST,
        kind=snapshot.tool,
        time=snapshot.time,
        untold=(*snapshot.untold, *_HOST.untold),
        polls=(Poll(0, vendor, ProbeState.OK),),
        calls=tuple({"at": 0, "vendor": vendor, **call} for call in snapshot.calls),
        files=tuple(files),
    )
