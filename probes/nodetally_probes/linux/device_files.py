"""Giving a container copies of a driver's device files, which its library looks for in /dev."""

import contextlib
import glob
import os
import stat
from collections.abc import Iterable
from pathlib import Path

from nodetally_probes.api import ProbeError, ProbeState


def copy_from(folder: Path, patterns: Iterable[str]) -> None:
    """Make each character device that matches below `folder` in our own /dev. Raises ProbeError."""
    for name in (name for pattern in patterns for name in glob.glob(pattern, root_dir=folder)):
        try:
            # A driver that is being unloaded takes its files away while we look.
            with contextlib.suppress(FileNotFoundError):
                _copy((folder / name).stat(), Path("/dev", name))
        except OSError as error:
            # NO_WORKER marks trouble of our own, which is never the hardware's fault.
            cause = f"copy_device_files: /dev/{name} cannot be made: {error.strerror}"
            raise ProbeError(ProbeState.NO_WORKER, cause) from None


def _copy(original: os.stat_result, copy: Path) -> None:
    is_current = copy.exists() and copy.stat().st_rdev == original.st_rdev
    if stat.S_ISCHR(original.st_mode) and not is_current:
        copy.parent.mkdir(parents=True, exist_ok=True)
        # Another worker may be opening the file, so it is replaced in one step.
        draft = copy.with_name(f".{copy.name}.{os.getpid()}")
        os.mknod(draft, original.st_mode, original.st_rdev)
        draft.replace(copy)
