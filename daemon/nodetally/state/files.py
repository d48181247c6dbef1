"""The state folder's JSON files, each with the number of its format."""

import json
import os
from pathlib import Path
from typing import TypeVar

from pydantic import ValidationError

from nodetally.api import wire
from nodetally.facts.stored import History, State
from nodetally.state.layout import from_format_1, to_format_1
from nodetally.system.files import replace_file

FORMAT = 1
_T = TypeVar("_T")
_MAX_BYTES = 16 << 20


class CorruptError(Exception):
    """The file is not what it should be."""


class NewerFormatError(Exception):
    """A later release wrote the file, so it must be left as it is."""


def read_record(path: Path | str, shape: type[_T]) -> _T:
    """Raises OSError, CorruptError or NewerFormatError."""
    with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
        content = file.read(_MAX_BYTES) or b""
    try:
        data = json.loads(content)
        if (version := data["format"]) > FORMAT:
            raise NewerFormatError(f"it has format {version}, and this release knows {FORMAT}")
        return wire.parse(
            json.dumps(from_format_1(data)).encode() if shape is State else content, shape
        )
    except ValidationError as error:
        raise CorruptError(f"{error.error_count()} field(s) are wrong") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise CorruptError("it is not JSON with a format number") from None


def as_stored(record: object) -> dict[str, object]:
    """A record as the JSON data of its file."""
    data = wire.as_data(record)
    return {"format": FORMAT, **(to_format_1(data) if isinstance(record, State) else data)}


def write_record(path: Path, record: object, *, flush: bool = True) -> None:
    """Raises OSError, and then the old file is still whole."""
    # Indenting takes json's slow path, which for a full history would delay the news of a fault.
    indent = None if isinstance(record, History) else 1
    replace_file(path, json.dumps(as_stored(record), indent=indent) + "\n", flush=flush)
