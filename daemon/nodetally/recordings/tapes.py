"""From the tapes that the taps have written to what a capture may keep of them."""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from nodetally.recordings.recording import Sighting
from nodetally_probes.vendors import all_vendors

# Only these paths are kept. We also read the machine's ids and init's variables,
# which may hold secrets.
_KEPT = re.compile(
    r"(?!.*\bdmi\b)(sys|dev|var/log/(pods|containers))(/.*)?|etc/passwd"
    r"|proc/(cpuinfo|meminfo|driver/.*|self/(cgroup|ns/pid)|sys/kernel/random/boot_id)"
    r"|proc/[0-9]+/(comm|status|cgroup)"
)
# Of these files, only the lines that we read are kept.
_LINES = {"meminfo": "MemTotal:", "cpuinfo": "processor", "status": "Uid:"}


def size_of(folder: Path) -> int:
    """The bytes on all tapes."""
    return sum(tape.stat().st_size for tape in folder.iterdir())


def read_tapes(folder: Path) -> tuple[tuple[dict[str, Any], ...], tuple[Sighting, ...]]:
    """The calls and the files, each in order of time."""
    calls: dict[tuple[Path, int], dict[str, Any]] = {}
    sightings = []
    for tape in folder.iterdir():
        for entry in _entries(tape):
            if "path" in entry:
                sightings.append(Sighting(**entry))
            else:
                # The note of a call's end replaces that of its beginning.
                calls[tape, entry.pop("number")] = entry
    sightings.sort(key=lambda sighting: sighting.at)
    files = tuple(_changes(_fit_to_keep(sightings)))
    return tuple(sorted(calls.values(), key=lambda call: call["at"])), files


def _entries(tape: Path) -> Iterator[dict[str, Any]]:
    for line in tape.read_bytes().splitlines():
        # A worker that was killed may have left half a line.
        with contextlib.suppress(ValueError):
            yield json.loads(line)


def _fit_to_keep(sightings: list[Sighting]) -> Iterator[Sighting]:
    signs = {file for vendor in all_vendors().values() for file, _ in vendor.quirks.platform_signs}
    statuses = (str(each.value) for each in sightings if each.path.endswith("/status"))
    uids = {
        uid for status in statuses for uid in re.findall(r"^Uid:\s+(\d+)", status, re.MULTILINE)
    }
    for sighting in sightings:
        path, text = sighting.path, sighting.value if sighting.sight == "text" else None
        if not (_KEPT.fullmatch(path) or path in signs):
            continue
        if isinstance(text, str) and path == "etc/passwd":
            users = re.findall(r"^([^:\n]+):[^:\n]*:(\d+):", text, re.MULTILINE)
            lines = [f"{name}::{uid}:" for name, uid in users if uid in uids]
        elif isinstance(text, str) and path.startswith("proc/"):
            start = _LINES.get(path.rpartition("/")[2], "")
            lines = [line for line in text.split("\n") if line.startswith(start)]
        else:
            yield sighting
            continue
        yield replace(sighting, value="\n".join(lines))


def _changes(sightings: Iterable[Sighting]) -> Iterator[Sighting]:
    """Leave out the looks that showed nothing new."""
    known: dict[tuple[str, bool], object] = {}
    for sighting in sightings:
        key, seen = (sighting.path, sighting.sight == "link"), (sighting.sight, sighting.value)
        if (before := known.get(key)) == seen:
            continue
        if before and not {sighting.sight} & {"text", "hex"}:
            # What was below this path may have gone, and must be recorded again if it comes back.
            known = {k: v for k, v in known.items() if not k[0].startswith(f"{sighting.path}/")}
        known[key] = seen
        yield sighting
