"""Operators' marks. Each is a file of its own, so two commands never overwrite each other."""

import contextlib
import hashlib
import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from urllib.parse import quote, unquote

from nodetally.facts.marks import Mark, Marks, Receipt, has_expired
from nodetally.facts.repairs import Repairs
from nodetally.state import repairs
from nodetally.state.files import CorruptError, NewerFormatError, read_record, write_record
from nodetally.system.files import remove_drafts
from nodetally.times import epoch_timestamp

_NODE = "node"
_LIFTED = "lifted"
_TIDY_AFTER_SECONDS = 600


def path_of(folder: Path, mark: Mark) -> Path:
    """Where a mark is written: by UUID if it can be, since another card may take the address."""
    name = f"{mark.action}-{quote(mark.uuid or mark.device or _NODE, safe=':')}"
    # A cordon that waits for a reboot must not be replaced by that of the next repair.
    owner = f"{mark.owner}, until the reboot" if mark.ends_with == "boot" else mark.owner
    if variant := "forget" if mark.forgets else owner:
        name += f"@{hashlib.sha256(variant.encode()).hexdigest()[:12]}"
    return folder / f"{name}.json"


def write(folder: Path, mark: Mark) -> Mark | None:
    """Returns the mark that it replaced. Raises OSError or NewerFormatError."""
    folder.mkdir(parents=True, exist_ok=True)
    remove_drafts(folder)
    replaced = None
    with contextlib.suppress(FileNotFoundError, CorruptError):
        replaced = read_record(path_of(folder, mark), Mark)
    write_record(path_of(folder, mark), mark)
    return replaced


def remove(folder: Path, chosen: Iterable[Mark], by: str | None = None) -> None:
    """Remove those of the marks that no other has replaced. Raises OSError."""
    remove_drafts(folder)
    files = read(folder).files
    for mark in chosen:
        if name := files.get(mark.token):
            # On a full disk, the mark must go all the same.
            with contextlib.suppress(OSError):
                if by:
                    write_record(folder / f"{_LIFTED}-{name}", Receipt(mark.token, by), flush=False)
            (folder / name).unlink(missing_ok=True)


def tidy(folder: Path, seen: Marks, now: float) -> None:
    """Remove the receipts and the expired cordons that the daemon has long since recorded."""
    remove_drafts(folder)
    long_ago = now - _TIDY_AFTER_SECONDS
    with contextlib.suppress(OSError):
        if expired := [mark for mark in seen.of("cordon") if has_expired(mark, long_ago)]:
            remove(folder, expired)
        for name in seen.receipts:
            if (folder / name).stat().st_mtime < long_ago:
                (folder / name).unlink()


def read(folder: Path, last: Marks | None = None) -> Marks:
    """Read every mark.

    One that cannot be read stays as it was in `last`. If it is new and a cordon, it holds the
    device that its file is named after.
    """
    last = last or Marks()
    try:
        names = sorted(os.listdir(folder))
    except (FileNotFoundError, NotADirectoryError):
        return Marks()
    except OSError as error:
        return replace(last, problems=(f"{folder} cannot be read: {error.strerror}",))
    earlier = {last.files[mark.token]: mark for mark in last.found}
    by_file, times, receipts, problems = {}, {}, {}, []
    for name in names:
        file = f"{folder}/{name}"
        action, _, target = name.removesuffix(".json").partition("@")[0].partition("-")
        if action == _LIFTED:
            with contextlib.suppress(OSError, CorruptError, NewerFormatError):
                receipts[name] = read_record(file, Receipt)
        if action not in ("cordon", "pause", "clear", "selftest") or not name.endswith(".json"):
            continue
        try:
            times[name] = epoch_timestamp(os.stat(file).st_mtime)
            by_file[name] = read_record(file, Mark)
        except FileNotFoundError:
            pass
        except (OSError, CorruptError, NewerFormatError) as error:
            problems.append(f"{file} cannot be read: {error}")
            if name in earlier:
                by_file[name] = earlier[name]
            elif action == "cordon":
                device = None if target == _NODE else unquote(target)
                by_file[name] = Mark("cordon", name, device, device, "its mark cannot be read")
    record = last.repairs
    if repairs.LOCK in names or repairs.FILE in names:
        try:
            record = repairs.read(folder)
        except (OSError, CorruptError, NewerFormatError) as error:
            problems.append(f"{folder}/{repairs.FILE} cannot be read: {error}")
        # The lock is looked at last, or a repair that has just begun would seem to be dead.
        if not repairs.is_running(folder):
            by_file = {name: m for name, m in by_file.items() if m.ends_with != "repair"}
            record = _once_over(folder, record)
    files = {mark.token: name for name, mark in by_file.items()}
    return Marks(tuple(by_file.values()), tuple(problems), files, times, receipts, repairs=record)


def _once_over(folder: Path, record: Repairs) -> Repairs:
    """A repair may have ended well since `record` was read."""
    with contextlib.suppress(OSError, CorruptError, NewerFormatError):
        if record.unfinished and repairs.read(folder) == record:
            return record.with_no_repair_running()
    return record
