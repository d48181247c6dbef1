"""What the hooks remember of a node from one run to the next. Add only optional fields."""

import contextlib
import fcntl
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, BinaryIO
from urllib.parse import quote

from nodetally.api import wire
from nodetally.settings import Settings
from nodetally.system.files import replace_file


@dataclass(frozen=True)
class Hold:
    """A GPU that must get no job."""

    why: str
    # The id of the GPU's placeholder job, once that job is known to have the GPU for good.
    job: str = ""


@dataclass(frozen=True)
class Setback:
    """Why the last hold failed. It is tried again at `until`, or when the node's jobs change."""

    why: str = ""
    jobs: tuple[str, ...] = ()
    seconds: float = 0
    # On the monotonic clock.
    until: float = 0


@dataclass(frozen=True)
class HookRecord:
    """`slurm-<node>.json`."""

    # The reason that we last wrote, and our reason before it, in case the last write has failed.
    reasons: tuple[str, ...] = ()
    # Slurm's own reason, which ours has replaced.
    displaced: str = ""
    # The devices that must be clean before the drain is lifted.
    unclean: tuple[str, ...] = ()
    # The boot in which this record was last compared with what the controller says.
    boot_id: str | None = None
    # By Slurm's number for the GPU.
    holds: dict[int, Hold] = field(default_factory=dict)
    # Whether placeholders or their reservation may exist.
    has_placeholders: bool = False
    setback: Setback = Setback()
    # The GPUs of each run of a job that was looked at, and the jobs that were told of a fault.
    gpus_of: dict[str, tuple[int, ...]] = field(default_factory=dict)
    told: tuple[str, ...] = ()


class RecordKeeper:
    """The record, which is written as it changes. With no file, it lasts only for this run."""

    def __init__(self, file: BinaryIO | None, settings: Settings) -> None:
        self._file, self._settings = file, settings
        self.is_stored = file is not None
        try:
            self.record, self.is_new = wire.parse(file.read() if file else b"", HookRecord), False
        except ValueError:
            self.record, self.is_new = HookRecord(), True

    def update(self, **changes: Any) -> None:
        """Change some fields."""
        before, self.record = self.record, replace(self.record, **changes)
        with contextlib.suppress(OSError):
            if before.unclean and not self.record.unclean:
                self._settings.unclean_file.unlink(missing_ok=True)
            if before.reasons and not self.record.reasons:
                self._settings.drained_file.unlink()
            elif self.record.reasons and not before.reasons:
                replace_file(self._settings.drained_file, "", flush=False)
        if self._file and (self.record != before or self.is_new):
            descriptor, content = self._file.fileno(), wire.dump(self.record)
            try:
                # One write covers the old record, so a hook that is killed leaves a whole one.
                os.pwrite(descriptor, content.ljust(os.fstat(descriptor).st_size), 0)
                os.ftruncate(descriptor, len(content))
                os.fsync(descriptor)
            except OSError:
                self.is_stored = False

    def show_unclean(self, why: str) -> None:
        """Write the drain's cause to a file that the daemon can read.

        Only root may open the record itself, because any reader could lock it.
        """
        with contextlib.suppress(OSError):
            replace_file(
                self._settings.unclean_file,
                json.dumps({"devices": self.record.unclean, "why": why}),
            )


@contextlib.contextmanager
def opened(name: str, settings: Settings, *, lock: bool = True) -> Iterator[RecordKeeper]:
    """Open the node's record. Hooks run side by side, so those that change it take a `lock`."""
    with contextlib.ExitStack() as stack:
        file = None
        with contextlib.suppress(OSError):
            # We run as root in a folder that the daemon's user can write, so links
            # are not followed.
            flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if lock else 0)
            path = settings.state_folder / f"slurm-{quote(name, safe='')}.json"
            file = stack.enter_context(open(os.open(path, flags, 0o600), "r+b", buffering=0))
            if lock:
                fcntl.flock(file, fcntl.LOCK_EX)
        yield RecordKeeper(file, settings)
