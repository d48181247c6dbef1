"""The two places at which a probe meets its host: a vendor's library, and sysfs and procfs.

A capture puts a tap on both, to write down what passes (`files`, `recorder`). A replay puts a tap
in the library's place, which answers from those notes (`player`). A daemon taps nothing, and pays
nothing.
"""

import contextlib
import os
from collections.abc import Iterator
from typing import Any, Literal

# What a look at a path has shown: a file's text or bytes, a link's target (None for no link), a
# folder's names, or only whether something is there.
Sight = Literal["text", "hex", "link", "names", "present", "unreadable", "absent"]


class Tap:
    """The default tap, which lets everything pass."""

    # Whether there is no host, so that no library may be loaded.
    is_replay = False

    def library(self, real: Any, error: type[Exception] | None = None) -> Any:
        """What to call in place of a binding that raises `error(code)`, or else of a C library."""
        return real

    def saw(self, path: str | os.PathLike[str], sight: Sight, value: object = None) -> None:
        """Take note of a look at a path."""


# A process serves one purpose, so it has one tap.
current = Tap()


@contextlib.contextmanager
def installed(tap: Tap) -> Iterator[None]:
    """Have this process use a tap."""
    global current
    before, current = current, tap
    try:
        yield
    finally:
        current = before
