"""Keeping one record on disk, and carrying on from memory when the disk cannot be written."""

import asyncio
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

from nodetally.state.record_file import RecordFile
from nodetally.system.threads import DiskCall, in_thread

_T = TypeVar("_T")


class Persisted(Generic[_T]):
    """One file. A change is written before `update` returns, and flushed afterwards."""

    def __init__(self, path: Path, empty: _T, *, owner: bool) -> None:
        self._file = RecordFile(path, empty)
        self._writing = DiskCall(self._write)
        self._changed = asyncio.Event()
        self._unflushed = asyncio.Event()
        self._write_problem: str | None = None
        self._flush_problem: str | None = None
        self._loaded = self._file.load(owner)
        self.record = self._written = self._loaded.record

    @property
    def problems(self) -> list[str]:
        """What an operator should know about the file."""
        return list(
            filter(None, (self._loaded.problem, self._write_problem or self._flush_problem))
        )

    def update(self, record: _T) -> None:
        """Remember a record, and wait until it is written, unless the disk blocks or fails."""
        has_changed, self.record = record != self.record, record
        if has_changed and self._loaded.writable:
            self._writing.run()
            self._changed.set()

    async def take_over(self, combine: Callable[[_T, _T, _T], _T]) -> None:
        """Become the owner. `combine` gets the record as first loaded, as stored now, and ours."""
        loaded = await in_thread(lambda: self._file.load(owner=True))
        combined = combine(self._loaded.record, loaded.record, self.record)
        self._loaded = loaded
        self.record = self._written = loaded.record
        self.update(combined)
        self._changed.set()

    async def keep_written(
        self, retry_seconds: float, deadline: float, on_problem: Callable[[], None]
    ) -> None:
        """Flush what `update` wrote, and write what it could not, until cancelled."""
        # An earlier daemon may have ended before its flush.
        self._changed.set()
        async with asyncio.TaskGroup() as tasks:
            # A task of its own, so that a slow flush delays no write.
            tasks.create_task(self._keep_flushed(retry_seconds, on_problem))
            while True:
                await self._changed.wait()
                self._changed.clear()
                before, writing = self._write_problem, self._writing.start()
                if not (await asyncio.wait([writing], timeout=deadline))[0]:
                    before = f"writing {self._file.path} blocks; carrying on from memory"
                    self._write_problem = before
                    on_problem()
                self._write_problem = await self._problem_of(writing)
                if self._write_problem != before:
                    on_problem()
                if self._write_problem:
                    await asyncio.sleep(retry_seconds)
                else:
                    self._unflushed.set()
                if self._is_behind():
                    self._changed.set()

    async def close(self) -> None:
        """Write and flush what is left."""
        while self._is_behind():
            if await self._problem_of(self._writing.start()):
                return
        await self._problem_of(in_thread(self._flush))

    async def _keep_flushed(self, retry_seconds: float, on_problem: Callable[[], None]) -> None:
        while True:
            await self._unflushed.wait()
            self._unflushed.clear()
            before = self._flush_problem
            self._flush_problem = await self._problem_of(in_thread(self._flush))
            if self._flush_problem != before:
                on_problem()
            if self._flush_problem:
                await asyncio.sleep(retry_seconds)
                self._changed.set()

    def _is_behind(self) -> bool:
        return self._loaded.writable and self.record != self._written

    def _write(self) -> None:
        record = self.record
        # After a failed flush the kernel may have dropped the data, so it is written again.
        if self._is_behind() or self._flush_problem:
            self._file.write(record)
            self._written = record

    def _flush(self) -> None:
        if self._loaded.writable:
            self._file.flush()

    async def _problem_of(self, call: asyncio.Future[None]) -> str | None:
        try:
            await call
        except OSError as error:
            return (
                f"{self._file.path} cannot be written ({error.strerror}); carrying on from memory"
            )
        return None
