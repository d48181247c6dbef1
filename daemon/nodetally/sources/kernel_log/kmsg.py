"""The records of /dev/kmsg, or of a plain file that holds the same."""

import contextlib
import errno
import os
import re
import stat
from pathlib import Path
from typing import NamedTuple

from nodetally.system import inotify

_KMSG = os.makedev(1, 11)
# The device gives one record to each read, and drops a record that does not fit. No record is
# longer than this.
_RECORD_BYTES = 8192
# Priority, sequence number, microseconds since the boot, flag, and whatever later kernels add.
_HEADER = re.compile(r"([0-9]{1,4}),([0-9]{1,20}),([0-9]{1,20}),([^,;]*)[^;]*;")
_LEVELS = 8


class LogRecord(NamedTuple):
    """One message. Unprintable characters stay as the kernel escapes them, so it is one line."""

    sequence: int
    uptime: float
    # False for what a program wrote, and for the rest of a line, which could begin with anything.
    is_kernels: bool
    message: str


def parse_record(line: str) -> LogRecord | None:
    """None for a line that has no header, such as a record's `KEY=value` context."""
    if not (header := _HEADER.match(line)):
        return None
    priority, sequence, microseconds, flag = header.groups()
    # No program can write with facility 0, which is the priority's upper part.
    is_kernels = int(priority) < _LEVELS and flag != "+"
    return LogRecord(int(sequence), int(microseconds) / 1e6, is_kernels, line[header.end() :])


class Kmsg:
    """An open log. Reading never blocks."""

    def __init__(self, path: Path) -> None:
        """Raises OSError."""
        self._path = path
        self._status = path.stat()
        self._is_device = self._status.st_rdev == _KMSG
        # Some containers link the name to the console, whose input we must not take.
        if not (self._is_device or stat.S_ISREG(self._status.st_mode)):
            raise OSError(errno.ENODEV, "it is neither the kernel's device nor a plain file")
        self._descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self._changes: int | None = None
        self._unended = b""

    def follow(self) -> int:
        """A descriptor that is readable when there may be more to read. Raises OSError."""
        if self._is_device:
            return self._descriptor
        self._changes = inotify.watch(self._path)
        return self._changes

    def close(self) -> None:
        """Close the log."""
        os.close(self._descriptor)
        if self._changes is not None:
            os.close(self._changes)

    def read(self) -> list[LogRecord] | None:
        """The next hundred records or so; None if nothing is new. Raises OSError."""
        if self._changes is not None:
            with contextlib.suppress(BlockingIOError):
                os.read(self._changes, _RECORD_BYTES)
        content = b""
        while len(content) < _RECORD_BYTES and (chunk := self._read_chunk()):
            content += chunk
        if not content:
            return None
        ended, _, rest = (self._unended + content).rpartition(b"\n")
        self._unended = rest[:_RECORD_BYTES]
        return list(filter(None, map(parse_record, ended.decode(errors="replace").split("\n"))))

    def was_replaced(self) -> bool:
        """Whether a plain file has been swapped or cut short. Raises OSError if it has gone."""
        if self._is_device:
            return False
        now, offset = self._path.stat(), os.lseek(self._descriptor, 0, os.SEEK_CUR)
        return not os.path.samestat(now, self._status) or now.st_size < offset

    def _read_chunk(self) -> bytes:
        while True:
            try:
                return os.read(self._descriptor, _RECORD_BYTES)
            except BlockingIOError:
                return b""
            except BrokenPipeError:
                # Records were overwritten. The next read gives the oldest that is left.
                continue
