"""A folder that stands for the recorded host's root. No path and no link leads out of it."""

import os
import shutil
from pathlib import Path

from nodetally.recordings.recording import Sighting


class Tree:
    """The folder. No link lies below another link or climbs above the root, so none leads out."""

    def __init__(self, root: Path) -> None:
        self.root = root
        # A probe would otherwise name the recording's users from this machine's file.
        self.show(Sighting(0, "etc/passwd", "text", "#"))

    def show(self, sighting: Sighting) -> None:
        """Make the tree agree with a look. Raises ValueError or OSError for one that is absurd."""
        *folders, name = map(file_name, sighting.path.split("/"))
        if sighting.sight == "absent" or (sighting.sight, sighting.value) == ("link", None):
            parent = self.root.joinpath(*folders)
            if parent.resolve() == parent and (
                sighting.sight == "absent" or (parent / name).is_symlink()
            ):
                _remove(parent / name)
            return
        path = self.root
        for folder in folders:
            _make_folder(path := path / folder)
        path /= name
        match sighting.sight, sighting.value:
            case "text" | "hex", str(text):
                _remove(path)
                path.write_bytes(bytes.fromhex(text) if sighting.sight == "hex" else text.encode())
            case "link", str(target):
                _remove(path)
                path.symlink_to(_confined(target, len(folders)))
            case "names", list(names):
                _make_folder(path)
                present, wanted = set(os.listdir(path)), set(map(file_name, names))
                for gone in present - wanted:
                    _remove(path / gone)
                for new in wanted - present:
                    (path / new).mkdir()
            case "present", _ if os.path.lexists(path):
                pass
            case _:
                # A folder is there, and reading it as a file fails.
                _make_folder(path)


def file_name(name: str) -> str:
    """Raises ValueError unless it names an entry of a folder."""
    if name in ("", ".", "..") or "/" in name:
        raise ValueError(f"{name!r} is not the name of a file")
    return name


def _confined(target: str, depth: int) -> str:
    """A link's target, kept inside the root with the least change, since probes parse it."""
    parts = os.path.normpath(target).split("/")
    climbs = depth if target.startswith("/") else min(parts.count(".."), depth)
    return "/".join([".."] * climbs + [part for part in parts if part not in ("", "..")]) or "."


def _make_folder(path: Path) -> None:
    if path.is_symlink() or not path.is_dir():
        _remove(path)
        path.mkdir()


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    elif os.path.lexists(path):
        path.unlink()
