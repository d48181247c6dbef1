"""Versioned JSON files that are replaced whole or not at all."""

import contextlib
import json
import os
import tempfile
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from nodetally import wire
from nodetally.state.records import FORMAT

_T = TypeVar("_T")
_MAX_BYTES = 16 << 20


class CorruptError(Exception):
    """The file is not what it should be."""


class NewerFormatError(Exception):
    """A later release wrote the file, so it must be left as it is."""


def read_record(path: Path, shape: type[_T]) -> _T:
    """Raises OSError, CorruptError or NewerFormatError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        content = file.read(_MAX_BYTES) or b""
    try:
        version = json.loads(content)["format"]
        if version > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this release knows {FORMAT}")
        return wire.parse(content, shape)
    except ValidationError as error:
        raise CorruptError(f"{error.error_count()} field(s) are wrong") from None
    except (ValueError, LookupError, TypeError, RecursionError):
        raise CorruptError("it is not JSON with a format number") from None


def write_record(path: Path, record: object) -> None:
    """Raises OSError, and then the old file is still whole."""
    content = {"format": FORMAT, **wire.as_data(record)}
    replace_file(path, json.dumps(content, indent=1) + "\n")


def replace_file(path: Path, text: str) -> None:
    """Write beside the file and rename. The draft is a dot-file, which folder watchers skip."""
    descriptor, draft = tempfile.mkstemp(dir=path.parent, prefix=".draft-")
    try:
        with open(descriptor, "w", encoding="utf-8") as file:
            # Root's commands and the daemon's user read each other's files.
            os.fchmod(descriptor, 0o644)
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(draft, path)
    except BaseException:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise
