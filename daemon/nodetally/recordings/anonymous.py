"""Taking the names out of a capture, the same way throughout, so that it replays as before."""

import hashlib
import json
import re
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cache
from typing import Any

from nodetally.api import wire
from nodetally.recordings.kernel_lines import about_devices
from nodetally.recordings.recording import REPLAYED_SETTINGS, Recording

# A whole UUID, also as cgroups spell it; the start of one, as a mask may give it; or a long id.
_ID = re.compile(
    r"(?<![0-9a-f])[0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}"
    r"|(?:(?<=\bGPU-)|(?<=\bMIG-))[0-9a-f][0-9a-f-]*\b|\b[0-9a-f]{32,}\b|(?<=@)[0-9a-f]{12}\b",
    re.IGNORECASE,
)
# Where drivers print a process's name, and a card's serial.
_PROCESS_IN_LOG = re.compile(
    r"(?<=name=)(?!<unknown>)[^,]+(?=,)|(?<=client ')[^']+"
    r"|(?:(?<=[Pp]rocess )|(?<=thread )).{1,16}?(?= pid[ :])"
    r"|(?<= in )[^ \[]{1,16}(?= \[[0-9]+\])"
)
_SERIAL_IN_LOG = re.compile(r"(?<=Serial Number: )\S+")
# The fields that hold a name, and what stands in for it.
_NAMED = {
    **dict.fromkeys(("user", "by", "owner"), "user"),
    **dict.fromkeys(("pod", "namespace", "container"), "pod"),
    "command": "process",
    "node": "host",
}
# A host or a process may be called `nvidia` or `ok`. In these fields, such a word is our own.
_OURS = {
    *("kind", "vendor", "probe", "state", "code", "codes", "finding", "source", "action", "sight"),
    *("path", "resource", "type", "product", "health", "verdict", "effect", "device_files"),
    *("policy", "baseline", "types", "scope", "slots", "driver_version", "workload_kind"),
}


def anonymous(recording: Recording, host_names: Iterable[str]) -> Recording:
    """Without the names of the host, its users, processes and pods, and with other ids.

    `host_names` are the host's other names, besides the node's name.
    """
    # We cannot tell where a line of an unknown form has a name.
    recording = replace(
        recording, kernel_log=recording.kernel_log and about_devices(recording.kernel_log)
    )
    settings = {k: v for k, v in recording.settings.items() if k in (*REPLAYED_SETTINGS, "checks")}
    # These folders' entries are made of pods' names, and only name a process's pod.
    files = tuple(each for each in recording.files if not each.path.startswith("var/"))
    data = wire.as_data(replace(recording, settings=settings, files=files, is_anonymous=True))
    disguise = _Disguise(data, host_names)
    for part in ("calls", "files"):
        data[part] = disguise.ids(data[part])
    for sighting in data["files"]:
        if _holds_names(sighting["path"]):
            sighting["value"] = disguise.names(sighting["value"])
    for line in data["kernel_log"] or ():
        line["message"] = disguise.processes(disguise.ids(line["message"]))
    for part in data.keys() - {"calls", "files", "kernel_log", "kind", "time"}:
        data[part] = disguise.names(disguise.ids(data[part]))
    return wire.parse(json.dumps(data).encode(), Recording)


class _Disguise:
    """Replaces names and ids. Its key is random and never stored, so no one can test guesses."""

    def __init__(self, data: dict[str, Any], host_names: Iterable[str]) -> None:
        self._key, self._scrambled = secrets.token_bytes(16), cache(self._scramble)
        self._names: dict[str, str] = {}
        for name, kind in _names_in(data, host_names):
            # A number could be part of an address or a time, and names no one.
            if name != "root" and not name.isdecimal():
                self._names.setdefault(name, f"{kind}-{len(self._names) + 1}")
        self._serials = dict(self._serials_in(data))
        self._a_name, self._a_serial = _any_of(self._names), _any_of(self._serials)

    def ids(self, data: Any, key: str = "") -> Any:
        """The data with UUIDs and serials replaced, in keys and values alike."""
        if isinstance(data, dict):
            return {self.ids(name): self.ids(part, name) for name, part in data.items()}
        if isinstance(data, list) and key == "cluster":
            # The UUID of an NVLink domain, as the library's bytes.
            return [*bytes.fromhex(self._scrambled(bytes(data).ljust(16, b"\0").hex()))][
                : len(data) and 16
            ]
        if isinstance(data, list):
            return [self.ids(item, key) for item in data]
        if not isinstance(data, str):
            return data
        if key in ("machine-id", "product_uuid", "board_asset_tag"):
            return self._scrambled(data)
        either = f"({self._a_serial})|(?i:{_ID.pattern})"
        return re.sub(either, lambda id: self._serials.get(id[1]) or self._scrambled(id[0]), data)

    def names(self, data: Any) -> Any:
        """The data with names replaced, in values only."""
        if isinstance(data, dict):
            return {key: part if key in _OURS else self.names(part) for key, part in data.items()}
        if isinstance(data, list):
            return list(map(self.names, data))
        if isinstance(data, str):
            # The first alternative steps over a UUID, so that a process called
            # `GPU` does not alter it.
            pattern = f"(?:GPU|MIG)-[0-9a-f]|{self._a_name}"
            return re.sub(pattern, self._other_name, data)
        return data

    def processes(self, line: str) -> str:
        """Replace only the process names in a kernel line, as a process may be called `nvidia`."""
        return _PROCESS_IN_LOG.sub(self._other_name, line)

    def _other_name(self, found: re.Match[str]) -> str:
        return self._names.get(found[0], found[0])

    def _serials_in(self, data: dict[str, Any]) -> Iterator[tuple[str, str]]:
        for key, text in _texts(data):
            serials = _SERIAL_IN_LOG.findall(text)
            if key == "uuid" and (core := re.fullmatch(r"GPU-([0-9a-f]{16})", text)):
                # AMD's driver also shows this number bare, in hexadecimal and in decimal.
                for form in ("016x", "x", "d"):
                    old, new = int(core[1], 16), int(self._scrambled(core[1]), 16)
                    yield format(old, form), format(new, form)
            elif key == "serial" or (key == "uuid" and not _ID.search(text)):
                serials.append(text)
            # A card with no serial has a placeholder such as `0`, which would match everywhere.
            yield from ((s, self._scrambled(s)) for s in serials if len(s) > 3 and s.strip("0"))

    def _scramble(self, id: str) -> str:
        """Scramble an id so that a prefix of it still scrambles to a prefix of the result."""
        result, seen = [], ""
        for character in id:
            seen += character.lower() if character.isalnum() else ""
            letters = "0123456789" if id.isdecimal() and len(id) > 8 else "0123456789abcdef"
            place = letters.find(character.lower())
            salt = seen[:-1] if place >= 0 else seen
            shift = hashlib.blake2s(salt.encode(), key=self._key).digest()[0]
            result.append(
                letters[(place + shift) % len(letters)] if character.isalnum() else character
            )
        return "".join(result)


def _holds_names(path: str) -> bool:
    return path == "etc/passwd" or path.endswith(("/comm", "/cgroup"))


def _names_in(data: dict[str, Any], host_names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Each name, with its kind."""
    for host in filter(None, (data["settings"].get("node"), *host_names)):
        yield from ((host, "host"), (host.partition(".")[0], "host"))
    yield from ((name, "host") for key, name in data["variables"].items() if key.endswith("NAME"))
    for sighting in data["files"]:
        if sighting["sight"] == "text" and sighting["path"] == "etc/passwd":
            yield from ((line.partition(":")[0], "user") for line in sighting["value"].split())
        elif sighting["sight"] == "text" and sighting["path"].endswith("/comm"):
            yield sighting["value"], "process"
    for key, text in _texts({part: data[part] for part in data.keys() - {"calls", "files"}}):
        if key in _NAMED:
            yield text, _NAMED[key]
        yield from ((name, "process") for name in _PROCESS_IN_LOG.findall(text))
    for device in (data["daemon"] or {}).get("devices", ()):
        yield from ((pod["name"], "pod") for pod in device["pods"])
    for event in (data["state"].get("events.json") or {}).get("events", ()):
        # The host may have had another name then.
        if event.get("kind") == "node":
            yield event["subject"], "host"


def _texts(data: Any, key: str = "") -> Iterator[tuple[str, str]]:
    """Each text, with the key of its field."""
    if isinstance(data, dict):
        for name, part in data.items():
            yield from _texts(part, name)
    elif isinstance(data, list):
        for item in data:
            yield from _texts(item, key)
    elif isinstance(data, str) and data:
        yield key, data


def _any_of(words: dict[str, str]) -> str:
    """A pattern that matches each of `words` as a whole word, the longest first."""
    choices = "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True)))
    return rf"(?<![^\W_])(?:{choices or '(?!)'})(?![^\W_])"
