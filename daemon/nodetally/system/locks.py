"""File locks as proof of life: the kernel releases a lock only when its process is gone."""

import contextlib
import fcntl
import os
import stat
import time
from pathlib import Path


def open_lock_file(path: Path | str, flags: int, mode: int = 0o600) -> int:
    """Open or create a lock file, owned like its folder so that the next daemon can lock it."""
    flags = (flags & ~os.O_CREAT) | os.O_NOFOLLOW | os.O_NONBLOCK
    try:
        descriptor = os.open(path, flags | os.O_CREAT | os.O_EXCL, mode)
    except FileExistsError:
        return os.open(path, flags)
    with contextlib.suppress(OSError):
        folder = os.stat(os.path.dirname(path))
        os.fchmod(descriptor, mode | 0o060 if folder.st_mode & stat.S_IWGRP else mode)
        os.fchown(descriptor, folder.st_uid, folder.st_gid)
    return descriptor


def try_lock(descriptor: int, kind: int) -> bool:
    """False only if another process holds the lock; a file system without locks holds none."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except OSError as error:
        return not isinstance(error, BlockingIOError)
    return True


def wait_for_lock(descriptor: int, kind: int) -> bool:
    """Like `try_lock`, but outlasts a process that holds the lock for an instant."""
    give_up = time.monotonic() + 0.1
    while not (ours := try_lock(descriptor, kind)) and time.monotonic() < give_up:
        time.sleep(0.005)
    return ours


def is_locked(path: Path | str) -> bool:
    """Whether some process holds the file's exclusive lock."""
    try:
        descriptor = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return False
    try:
        return not try_lock(descriptor, fcntl.LOCK_SH)
    finally:
        os.close(descriptor)
