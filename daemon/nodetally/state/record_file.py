"""A record's file, which is replaced first and flushed later. Every call here may block.

A power cut between the two can leave the file empty. So until the flush has ended, the last
flushed version keeps a second name, `<name>.previous`.
"""

import contextlib
import os
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from nodetally.state.files import CorruptError, NewerFormatError, read_record, write_record

_T = TypeVar("_T")


@dataclass(frozen=True)
class Restored(Generic[_T]):
    """A stored record, whether it may be replaced, and what was wrong with its file."""

    record: _T
    writable: bool
    problem: str | None = None


class RecordFile(Generic[_T]):
    """One thread may write while another flushes."""

    def __init__(self, path: Path, empty: _T) -> None:
        self.path = path
        self._empty = empty
        self._previous = path.with_name(f"{path.name}.previous")
        self._renaming = threading.Lock()

    def load(self, owner: bool) -> Restored[_T]:
        """Read the record. The folder's owner sets a corrupt file aside."""
        try:
            return Restored(read_record(self.path, type(self._empty)), owner)
        except (FileNotFoundError, NotADirectoryError):
            return Restored(self._empty, owner)
        except (NewerFormatError, OSError) as error:
            cause = error.strerror if isinstance(error, OSError) else error
            return Restored(
                self._empty, False, f"{self.path} is left untouched and unused: {cause}"
            )
        except CorruptError as error:
            return self._recover(owner, f"{self.path} is corrupt ({error})")

    def write(self, record: _T) -> None:
        """Replace the file, which is enough to outlast this process. Raises OSError."""
        with self._renaming:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            # If the second name is taken, the present version has not been flushed either.
            with contextlib.suppress(OSError):
                os.link(self.path, self._previous)
            write_record(self.path, record, flush=False)

    def flush(self) -> None:
        """Make the file outlast a power cut. Raises OSError."""
        with contextlib.suppress(FileNotFoundError), open(self.path, "rb") as file:
            os.fsync(file)
            with self._renaming:
                if self._previous.exists() and os.path.samefile(file.fileno(), self.path):
                    self._previous.unlink()

    def _recover(self, owner: bool, problem: str) -> Restored[_T]:
        try:
            previous = read_record(self._previous, type(self._empty))
        except (OSError, CorruptError, NewerFormatError):
            previous = None
        if owner:
            aside = self.path.with_name(f"{self.path.name}.corrupt-{time.time_ns()}")
            try:
                self.path.rename(aside)
            except OSError as error:
                owner, problem = False, f"{problem} and cannot be set aside ({error.strerror})"
            else:
                problem += f" and was set aside as {aside.name}"
        if previous is None:
            return Restored(self._empty, owner, problem)
        if owner:
            with contextlib.suppress(OSError):
                self._previous.rename(self.path)
        return Restored(previous, owner, f"{problem}; the version before it is used")
