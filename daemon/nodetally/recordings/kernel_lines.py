"""The part of this host's kernel log that a capture keeps."""

import contextlib
import time
from collections.abc import Iterable, Sequence

from nodetally.recordings.recording import LogLine
from nodetally.settings import Settings
from nodetally.sources.kernel_log.kmsg import Kmsg
from nodetally.sources.kernel_log.source import log_readers
from nodetally_probes.linux import aer
from nodetally_probes.vendors import all_vendors


class KernelLines:
    """The kernel's lines, each with the time at which it was first seen."""

    def __init__(self, settings: Settings) -> None:
        self._path, self._log = settings.host_root / "dev/kmsg", None
        self._lines: list[LogLine] = []
        is_wanted = settings.kernel_log and not settings.demo
        self.trouble = "" if is_wanted else "the kernel log, which the settings turn off"
        try:
            self._log = Kmsg(self._path) if is_wanted else None
        except OSError as error:
            self.trouble = f"the kernel log, which could not be read: {error.strerror}"

    def read(self, now: float) -> None:
        # Under a flood, reading would never end.
        give_up = time.monotonic() + 10
        with contextlib.suppress(OSError):
            while self._log and time.monotonic() < give_up:
                if (records := self._log.read()) is None:
                    return
                self._lines += (
                    LogLine(now, record.sequence, record.uptime, record.message)
                    for record in records
                    if record.is_kernels
                )

    def about(self, addresses: Sequence[str]) -> tuple[LogLine, ...]:
        """Close the log, and return the lines about devices. Others may reveal a user's work."""
        if self._log:
            self._log.close()
        return about_devices(self._lines, addresses)


def about_devices(lines: Iterable[LogLine], addresses: Sequence[str] = ()) -> tuple[LogLine, ...]:
    """The lines of a form that we know, and any other that begins with one of the addresses."""
    readers = log_readers().values()
    starts = tuple(start for v in all_vendors().values() for start in v.quirks.log_starts)
    slots = [address[:-2] for address in addresses]

    def is_kept(message: str) -> bool:
        named = message.startswith(starts) or any(slot in message[:80] for slot in slots)
        return named or aer.is_about_pcie(message) or any(read(message) for read in readers)

    return tuple(line for line in lines if is_kept(line.message))
