"""Operators' marks. Each is a file of its own, so two commands never overwrite each other."""

import contextlib
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote, unquote

from nodetally.state.files import CorruptError, NewerFormatError, read_record, write_record
from nodetally.state.records import Mark
from nodetally_probes.sysfs import list_names

_NODE = "node"


@dataclass(frozen=True)
class Marks:
    """The marks in a folder, and what was wrong with the others."""

    found: tuple[Mark, ...] = ()
    problems: tuple[str, ...] = ()

    def of(self, action: str) -> list[Mark]:
        """The marks of one kind."""
        return [mark for mark in self.found if mark.action == action]

    def pause_left(self, now: float) -> float:
        """Seconds until polling resumes; 0 if it is not paused."""
        return max([0, *((mark.until or 0) - now for mark in self.of("pause"))])


def path_of(folder: Path, mark: Mark) -> Path:
    """The file that holds a mark."""
    return folder / f"{mark.action}-{quote(mark.device or _NODE, safe=':')}.json"


def write(folder: Path, mark: Mark) -> None:
    """Raises OSError, or NewerFormatError if a later release's mark is in the way."""
    folder.mkdir(parents=True, exist_ok=True)
    with contextlib.suppress(FileNotFoundError, CorruptError):
        read_record(path_of(folder, mark), Mark)
    write_record(path_of(folder, mark), mark)


def read(folder: Path) -> Marks:
    """Read every mark. A cordon that cannot be read still holds, by the name of its file."""
    found, problems = [], []
    for name in list_names(folder):
        action, _, target = name.removesuffix(".json").partition("-")
        if action not in ("cordon", "pause", "clear") or not name.endswith(".json"):
            continue
        try:
            found.append(read_record(folder / name, Mark))
        except FileNotFoundError:
            pass
        except (OSError, CorruptError, NewerFormatError) as error:
            problems.append(f"{folder / name} cannot be read: {error}")
            if action == "cordon":
                device = None if target == _NODE else unquote(target)
                found.append(Mark("cordon", name, device, reason="its mark cannot be read"))
    return Marks(tuple(found), tuple(problems))
