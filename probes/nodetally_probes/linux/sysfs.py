"""Reading small files of sysfs and procfs, where absence is ordinary.

Code that runs in every poll joins its paths as strings. A `Path` interns each of its parts, and
that churn makes Python rebuild its table of interned strings, at a cost of a megabyte or two.

A capture records what is read through this module, and no other look at the host's files.
"""

import glob
import os
import re

from nodetally_probes import taps
from nodetally_probes.api import driver_call
from nodetally_probes.linux.shortage import is_shortage

_Path = str | os.PathLike[str]


def read_text(path: _Path) -> str | None:
    """A file's text without the white space around it, or None if it cannot be read."""
    try:
        with driver_call(), open(path, "rb", buffering=0) as file:
            text = file.read().decode(errors="replace").strip()
    except OSError as error:
        _note_failure(path, error)
        return None
    taps.current.saw(path, "text", text)
    return text


def read_start(path: _Path, size: int) -> bytes:
    """The first bytes of a binary file; none if it cannot be read."""
    try:
        with open(path, "rb", buffering=0) as file:
            content = file.read(size)
    except OSError:
        return b""
    taps.current.saw(path, "hex", content.hex())
    return content


def read_int(path: _Path, base: int = 10) -> int | None:
    """The integer in a file, or None if there is none."""
    text = read_text(path)
    try:
        return int(text, base) if text else None
    except ValueError:
        return None


def is_there(path: _Path) -> bool:
    """Whether a path exists. Unlike `exists`, this raises OSError if it cannot tell."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        taps.current.saw(path, "absent")
        return False
    taps.current.saw(path, "present")
    return True


def exists(path: _Path) -> bool:
    """Whether there is a file, a folder or a link, which may lead nowhere."""
    if link_target(path) is not None:
        return True
    found = os.path.exists(path)
    taps.current.saw(path, "present" if found else "absent")
    return found


def link_target(path: _Path) -> str | None:
    """Where a link leads, which need not exist; None if it is no link."""
    try:
        target = os.readlink(path)
    except OSError:
        target = None
    taps.current.saw(path, "link", target)
    return target


def link_name(path: _Path) -> str | None:
    """The last component of a link's target."""
    return None if (target := link_target(path)) is None else os.path.basename(target)


def list_names(path: _Path) -> list[str]:
    """A folder's entries in order; none if it cannot be read."""
    try:
        names = sorted(os.listdir(path))
    except OSError as error:
        _note_failure(path, error)
        return []
    taps.current.saw(path, "names", names)
    return names


def matching(folder: _Path, pattern: str) -> list[str]:
    """The paths below a folder that fit a pattern, relative to that folder."""
    found = glob.glob(pattern, root_dir=folder)
    for name in found:
        taps.current.saw(f"{folder}/{name}", "present")
    return found


def _note_failure(path: _Path, error: OSError) -> None:
    if is_shortage(error):
        raise error
    is_absent = isinstance(error, FileNotFoundError | NotADirectoryError)
    taps.current.saw(path, "absent" if is_absent else "unreadable")


def numeric_order(name: str) -> list[str | int]:
    """A sort key that puts `hwmon9` before `hwmon10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]
