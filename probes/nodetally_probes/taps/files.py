"""Writing down the files that are read below the host's root, each under its real path."""

import contextlib
import json
import os
import time
from pathlib import Path

from nodetally_probes.taps import Sight, Tap

# The kernel follows no more links in one path either.
_MOST_LINKS = 40


class FileRecorder(Tap):
    """Appends lines of JSON to a tape. Each is written at once, so that a crash loses none."""

    def __init__(self, tape: Path, root: Path) -> None:
        self._tape, self._root = tape, os.path.join(root, "")

    def write(self, **entry: object) -> None:
        """Append an entry. A full disk loses the entry, and must not fail the probe."""
        line = json.dumps({"at": round(time.monotonic(), 6), **entry})
        with contextlib.suppress(OSError), self._tape.open("ab", buffering=0) as file:
            file.write(f"{line}\n".encode())

    def saw(self, path: str | os.PathLike[str], sight: Sight, value: object = None) -> None:
        if (name := os.fspath(path)).startswith(self._root):
            parts = name.removeprefix(self._root).split("/")
            value = self._from_root(value) if isinstance(value, str) and sight == "link" else value
            self.write(path=self._resolve(parts, sight != "link"), sight=sight, value=value)

    def _resolve(self, parts: list[str], follow_last: bool) -> str:
        """Note each link on the way, because sysfs says much by where its links lead."""
        real: list[str] = []
        links = 0
        while parts:
            if (name := parts.pop(0)) in ("", ".", ".."):
                real = real[:-1] if name == ".." else real
                continue
            here = "/".join([*real, name])
            # `proc/self` leads elsewhere for each of our processes.
            may_follow = (parts or follow_last) and links < _MOST_LINKS and here != "proc/self"
            if may_follow and (target := self._from_root(_target(self._root + here))):
                self.write(path=here, sight="link", value=target)
                real = [] if target.startswith("/") else real
                parts, links = target.split("/") + parts, links + 1
            else:
                real.append(name)
        return "/".join(real)

    def _from_root(self, target: str) -> str:
        """A link's target as the host itself would see it."""
        return f"/{target.removeprefix(self._root)}" if target.startswith(self._root) else target


def _target(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
