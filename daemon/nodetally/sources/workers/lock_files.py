"""Counting workers across restarts of the daemon.

Each worker inherits the lock on a file. The kernel releases it only when the process is really
gone, so a lock that is held and is not ours marks an orphan: a worker that an earlier daemon could
not kill. The file says which slots its worker hangs on, so that a later daemon can skip them.
"""

import asyncio
import contextlib
import fcntl
import json
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import BinaryIO, NamedTuple, TypeVar

from nodetally.system.locks import is_locked, open_lock_file, try_lock
from nodetally.system.threads import DISK_SECONDS, in_thread
from nodetally_probes.linux.sysfs import read_text

_T = TypeVar("_T")
_MAX_FILES = 8


class Note(NamedTuple):
    """A worker's listing, and those of its slots on which it hangs."""

    slots: tuple[str, ...] = ()
    hung: tuple[str, ...] = ()


class LockFiles:
    """One vendor's lock files. A read-only or blocked disk means no files, and no error."""

    def __init__(self, folder: Path, name: str) -> None:
        self._paths = [f"{folder}/.worker-{name}-{number}" for number in range(_MAX_FILES)]
        self._is_blocked = False

    async def take(self) -> BinaryIO | None:
        """A locked file for a new worker to inherit, which the caller must then close."""
        return await self._on_disk(self._take)

    async def survey(self, ours: Mapping[str, Note]) -> list[Note] | None:
        """Write our workers' notes, which are given by path, and return those of the orphans."""

        def survey() -> list[Note]:
            for path, note in ours.items():
                with contextlib.suppress(OSError), open(path, "w", opener=open_lock_file) as file:
                    file.write(json.dumps(note) if note.hung else "")
            return [_read(p) for p in self._paths if p not in ours and is_locked(p)]

        return await self._on_disk(survey)

    def _take(self) -> BinaryIO | None:
        for path in self._paths:
            file = open(path, "ab", buffering=0, opener=open_lock_file)  # noqa: SIM115
            if try_lock(file.fileno(), fcntl.LOCK_EX):
                file.truncate(0)
                return file
            file.close()
        return None

    async def _on_disk(self, function: Callable[[], _T]) -> _T | None:
        """Run `function` in a thread. None if it fails or blocks, or an earlier call blocks."""

        def ended(_: asyncio.Future[_T]) -> None:
            self._is_blocked = False

        if self._is_blocked:
            return None
        self._is_blocked = True
        (call := in_thread(function)).add_done_callback(ended)
        await asyncio.wait([call], timeout=DISK_SECONDS)
        return call.result() if call.done() and not call.exception() else None


def _read(path: str) -> Note:
    try:
        slots, hung = json.loads(read_text(path) or "")
        return Note(tuple(map(str, slots)), tuple(map(str, hung)))
    except (ValueError, TypeError):
        return Note()
