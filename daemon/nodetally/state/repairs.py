"""The record of repairs, and the lock that a repair holds for as long as it runs."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from nodetally.facts.repairs import Repairs
from nodetally.state.files import read_record, write_record
from nodetally.system.locks import is_locked, open_lock_file, wait_for_lock

FILE, LOCK = "repairs.json", ".repair"


def read(folder: Path) -> Repairs:
    """Raises OSError, CorruptError or NewerFormatError."""
    try:
        return read_record(folder / FILE, Repairs)
    except FileNotFoundError:
        return Repairs()


def write(folder: Path, repairs: Repairs) -> None:
    """Raises OSError."""
    write_record(folder / FILE, repairs)


def is_running(folder: Path) -> bool:
    """Whether a repair runs. The kernel ends its lock however the repair itself ends."""
    return is_locked(folder / LOCK)


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[int | None]:
    """The lock's descriptor, or None while another repair has the lock. Raises OSError."""
    descriptor = open_lock_file(folder / LOCK, os.O_RDWR)
    try:
        yield descriptor if wait_for_lock(descriptor, fcntl.LOCK_EX) else None
    finally:
        os.close(descriptor)
