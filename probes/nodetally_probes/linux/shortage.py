"""Telling a shortage in this process apart from a fault of the device that it was reading."""

import contextlib
import errno
import os

# Several must be free, because a library that ran out has since closed the few that it did get.
_SPARE_DESCRIPTORS = 8


class NoThreadError(OSError):
    """A thread could not be started."""


def is_shortage(error: BaseException) -> bool:
    """Whether this process is out of descriptors, memory or threads, which is no device's fault."""
    if isinstance(error, MemoryError | NoThreadError):
        return True
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE, errno.ENOMEM)


def require_spare_descriptors() -> None:
    """Raises OSError. A library that gets no descriptor may blame its driver or a device."""
    with contextlib.ExitStack() as stack:
        for _ in range(_SPARE_DESCRIPTORS):
            stack.callback(os.close, os.open(os.devnull, os.O_RDONLY))
