"""Keeping one record on disk, and carrying on from memory when the disk will not have it."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from nodetally.state.files import CorruptError, NewerFormatError, read_record, write_record
from nodetally.threads import in_thread

_T = TypeVar("_T")


class Store(Generic[_T]):
    """One file. Writes happen off the event loop, and only when the record has changed."""

    def __init__(self, path: Path, empty: _T, *, writable: bool) -> None:
        self._path = path
        self._writable = writable
        self._changed = asyncio.Event()
        self._load_problem: str | None = None
        self._write_problem: str | None = None
        self.record = self._written = self._load(empty)

    @property
    def problems(self) -> list[str]:
        """What an operator should know about the file."""
        return [problem for problem in (self._load_problem, self._write_problem) if problem]

    def update(self, record: _T) -> None:
        """Remember a record, and have it written soon."""
        if record != self.record:
            self.record = record
            self._changed.set()

    async def keep_written(self, retry_seconds: float, on_problem: Callable[[], None]) -> None:
        """Write each change, until cancelled."""
        while True:
            await self._changed.wait()
            self._changed.clear()
            before = self._write_problem
            await self.flush()
            if self._write_problem != before:
                on_problem()
            if self._write_problem:
                await asyncio.sleep(retry_seconds)
                self._changed.set()

    async def flush(self) -> None:
        """Write now, if there is anything to write."""
        record = self.record
        if not self._writable or record == self._written:
            return
        try:
            await in_thread(lambda: self._write(record))
        except OSError as error:
            self._write_problem = (
                f"{self._path} cannot be written ({error.strerror}); carrying on from memory"
            )
        else:
            self._written, self._write_problem = record, None

    def _write(self, record: _T) -> None:
        self._path.parent.mkdir(parents=True, exist_ok=True)
        write_record(self._path, record)

    def _load(self, empty: _T) -> _T:
        try:
            return read_record(self._path, type(empty))
        except (FileNotFoundError, NotADirectoryError):
            pass
        except (NewerFormatError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            self._load_problem = f"{self._path} is left untouched and unused: {cause}"
            self._writable = False
        except CorruptError as error:
            self._load_problem = f"{self._path} is corrupt ({error}){self._set_aside()}"
        return empty

    def _set_aside(self) -> str:
        if not self._writable:
            return ""
        aside = self._path.with_name(f"{self._path.name}.corrupt-{time.time_ns()}")
        try:
            self._path.rename(aside)
        except OSError as error:
            self._writable = False
            return f" and cannot be set aside ({error.strerror})"
        return f" and was set aside as {aside.name}"
