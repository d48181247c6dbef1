"""Telling commands that a daemon has used a state folder, whether it runs now, and where."""

import contextlib
import fcntl
import os
from collections.abc import Iterator
from pathlib import Path

from nodetally.system.locks import is_locked, open_lock_file, wait_for_lock
from nodetally_probes.linux.sysfs import read_text

_NAME = ".daemon"


class Claim:
    """A daemon's hold on its folder. `is_ours` is false while another daemon has it."""

    def __init__(self, descriptor: int | None, url: str) -> None:
        self._descriptor = descriptor
        self._url = url
        # A command that is only looking holds the lock for an instant.
        self.is_ours = descriptor is None or wait_for_lock(descriptor, fcntl.LOCK_EX)
        # When the folder's last daemon was last known to run, in seconds since the epoch.
        self.last_alive: float | None = None
        if self.is_ours:
            if descriptor is not None and (status := os.fstat(descriptor)).st_size:
                self.last_alive = status.st_mtime
            self._sign()

    def touch(self) -> None:
        """Note that the daemon runs now, so that the next daemon can tell how long none ran."""
        if self._descriptor is not None and self.is_ours:
            with contextlib.suppress(OSError):
                os.utime(self._descriptor)

    def wait(self) -> None:
        """Block until the other daemon has ended, and take its place."""
        if self._descriptor is not None:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX)
        self.is_ours = True
        self._sign()

    def _sign(self) -> None:
        if self._descriptor is not None:
            with contextlib.suppress(OSError):
                os.ftruncate(self._descriptor, 0)
                os.write(self._descriptor, f"{self._url}\n".encode())


@contextlib.contextmanager
def claim_folder(folder: Path, url: str) -> Iterator[Claim]:
    """Hold the folder while the daemon runs."""
    with contextlib.ExitStack() as stack:
        descriptor = None
        # Writing the state will fail in the same way, and that is reported.
        with contextlib.suppress(OSError):
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = open_lock_file(folder / _NAME, os.O_RDWR, 0o644)
            stack.callback(os.close, descriptor)
        yield Claim(descriptor, url)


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
