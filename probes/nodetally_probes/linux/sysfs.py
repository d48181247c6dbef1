"""Reading small files of sysfs and procfs, where absence is ordinary.

Code that runs in every poll joins its paths as strings. A `Path` interns each of its parts, and
that churn makes Python rebuild its table of interned strings, at a cost of a megabyte or two.
"""

import os
import re

from nodetally_probes.api import driver_call
from nodetally_probes.linux.shortage import is_shortage

_Path = str | os.PathLike[str]


def read_text(path: _Path) -> str | None:
    """A file's text without the white space around it, or None if it cannot be read."""
    try:
        with driver_call(), open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").strip()
    except OSError as error:
        if is_shortage(error):
            raise
        return None


def read_int(path: _Path, base: int = 10) -> int | None:
    """The integer in a file, or None if there is none."""
    text = read_text(path)
    try:
        return int(text, base) if text else None
    except ValueError:
        return None


def is_there(path: _Path) -> bool:
    """Raises OSError if it cannot tell, which `os.path.exists` would take for absence."""
    try:
        os.stat(path)
    except (FileNotFoundError, NotADirectoryError):
        return False
    return True


def link_name(path: _Path) -> str | None:
    """The last component of a link's target, which need not exist."""
    try:
        return os.path.basename(os.readlink(path))
    except OSError:
        return None


def list_names(path: _Path) -> list[str]:
    """A folder's entries in order; none if it cannot be read."""
    try:
        return sorted(os.listdir(path))
    except OSError as error:
        if is_shortage(error):
            raise
        return []


def numeric_order(name: str) -> list[str | int]:
    """A sort key that puts `hwmon9` before `hwmon10`."""
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if position % 2 else part for position, part in enumerate(parts)]
