"""From a file that someone has sent to a recording. Each ValueError here names the cause."""

import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from dataclasses import replace
from pkgutil import resolve_name
from typing import BinaryIO

from pydantic import ValidationError

from nodetally import rules
from nodetally.api import wire
from nodetally.facts.host import Machine
from nodetally.facts.stored import KnownCard, State
from nodetally.recordings import dmesg
from nodetally.recordings.recording import (
    CAPTURE,
    FORMAT,
    MAX_BYTES,
    LogLine,
    Poll,
    Recording,
    Sighting,
)
from nodetally.sources.kernel_log.source import log_readers
from nodetally.state.files import as_stored
from nodetally_probes.api import ProbeState
from nodetally_probes.api.log import Kind
from nodetally_probes.api.pci import parse_address
from nodetally_probes.api.snapshot import Snapshot
from nodetally_probes.vendors import all_vendors

_BOOT_ID = "recorded"
_HOST = Recording(
    kind="",
    settings={"node": "unnamed", "container": False},
    files=(Sighting(0, "proc/sys/kernel/random/boot_id", "text", _BOOT_ID),),
    untold=(
        "the host's name, CPUs, memory and network ports, and other vendors' devices",
        "what a daemon would remember, such as a card that has since left the bus",
    ),
)
# A bug report quotes the journals of earlier boots too. Only this section is of the last one.
_BUG_REPORT = re.compile(r"^_{40,}\s+dmesg:$(.*?)(?=^_{40,}$|\Z)", re.MULTILINE | re.DOTALL)
# Later than any line that a daemon's stored state says it has already acted on.
_FIRST_SEQUENCE = 1 << 40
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
        if not (log and any(_cards_in(log))):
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


def with_log(recording: Recording, log: list[dmesg.Line]) -> Recording:
    """The log takes the place of the recording's own, and is taken to be from before it."""
    ends = dmesg.last_time(log)
    gap = max((recording.time - ends).total_seconds(), 0) if recording.time and ends else 0
    lines = tuple(
        LogLine(recording.began, _FIRST_SEQUENCE + n, recording.began - gap - age, line.message)
        for n, (line, age) in enumerate(zip(log, dmesg.ages(log), strict=True))
    )
    untold = tuple(item for item in recording.untold if not item.startswith("the kernel log"))
    recording = replace(recording, kernel_log=lines, untold=untold, time=recording.time or ends)
    if recording.kind == CAPTURE:
        return recording
    if recording.time is None:
        when = "the date: each time here is counted as if the log had ended just now"
        recording = replace(recording, untold=(*recording.untold, when))
    return _with_cards_of_log(recording, log)


def _with_cards_of_log(recording: Recording, log: list[dmesg.Line]) -> Recording:
    """A card that only the log knows of is one that a daemon would remember."""
    asked = {poll.vendor for poll in recording.polls if poll.state is ProbeState.OK}
    on_bus = {sighting.path.split("/")[-2] for sighting in recording.files}
    cards = {
        address: KnownCard(vendor, address, _BOOT_ID, pci_address=address)
        for vendor, address, is_grave in _cards_in(log)
        # Beside a snapshot that lacks it, only a grave line shows that the card is lost.
        if address not in on_bus and (is_grave or not asked)
    }
    unasked = {card.vendor for card in cards.values()} - asked
    if not asked:
        unasked = unasked or {name for name in log_readers() if name}
        what = "whether any card works now, or which there are: a log names only those in trouble"
        recording = replace(recording, untold=(what, *recording.untold))
    # With no driver to ask, no line may be put down to a time before a reset.
    first_ran = None if asked else "0"
    state = State(Machine({}, _BOOT_ID, None, None), tuple(cards.values()), first_ran=first_ran)
    polls = (Poll(0, name, ProbeState.NOT_RECORDED) for name in sorted(unasked))
    tool = recording.kind.removesuffix(" and a kernel log") if asked else ""
    return replace(
        recording,
        kind=f"{tool} and a kernel log" if tool else "a kernel log",
        polls=(*recording.polls, *polls),
        state={"state.json": as_stored(state)},
    )


def _cards_in(log: list[dmesg.Line]) -> Iterator[tuple[str, str, bool]]:
    """The vendor and the address in each line about one card, and whether that withdraws it."""
    readers = {name: read for name, read in log_readers().items() if name}
    for message in dict.fromkeys(line.message for line in log):
        for vendor, read in readers.items():
            for signal in read(message):
                rule = rules.default_rule(signal.code)
                is_grave = bool(rule and rule.effect is rules.Effect.UNHEALTHY)
                # An Xid's line leaves out the function.
                address = parse_address(f"{signal.address}") or parse_address(f"{signal.address}.0")
                if address:
                    yield vendor, address, is_grave or signal.kind is Kind.FATAL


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
    # What is copied from a web page or a mail has spaces that do not break.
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
    return bare if any(_cards_in(bare)) else None


def _snapshot(text: str) -> tuple[str, Snapshot] | None:
    for name, vendor in all_vendors().items():
        if vendor.quirks.read_snapshot and (
            found := resolve_name(vendor.quirks.read_snapshot)(text)
        ):
            return name, found
    return None


def _of_snapshot(vendor: str, snapshot: Snapshot) -> Recording:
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
