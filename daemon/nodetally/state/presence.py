"""Telling commands that a daemon has used a state folder, whether it runs now, and where."""

import contextlib
import fcntl
import os
import time
from collections.abc import Iterator
from pathlib import Path

from nodetally.locks import is_locked, try_lock
from nodetally_probes.sysfs import read_text

_NAME = ".daemon"


@contextlib.contextmanager
def claim(folder: Path, url: str) -> Iterator[bool]:
    """Hold the folder while the daemon runs. Yields False if another daemon holds it."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        descriptor = os.open(folder / _NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o644)
    except OSError:
        descriptor = None  # The store meets the same error, and reports it.
    if descriptor is None:
        yield True
        return
    try:
        # A command that is only looking holds the lock for an instant.
        give_up = time.monotonic() + 0.1
        while not (ours := try_lock(descriptor, fcntl.LOCK_EX)) and time.monotonic() < give_up:
            time.sleep(0.005)
        if ours:
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, 0o644)
                os.ftruncate(descriptor, 0)
                os.write(descriptor, f"{url}\n".encode())
        yield ours
    finally:
        os.close(descriptor)


def was_used(folder: Path) -> bool:
    """Whether a daemon should be there. A folder that we may not look into is a daemon's."""
    try:
        return (folder / _NAME).exists() or (folder / "state.json").exists()
    except OSError:
        return True


def is_running(folder: Path) -> bool:
    """Whether a daemon holds the folder now."""
    return is_locked(folder / _NAME)


def last_url(folder: Path) -> str | None:
    """Where the folder's last daemon listened."""
    url = read_text(folder / _NAME) or ""
    return url if url.startswith(("http://", "https://")) else None
