"""Layering flags over variables over the file, and remembering where each value came from."""

import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from nodetally.settings.baseline import Baseline, CardBaseline
from nodetally.settings.schema import RepairSettings, Settings, SiteCheck, SlurmSettings
from nodetally.settings.values import EntryError, detected_resources
from nodetally.text import closest, suggest

DEFAULT_FILE = Path("/etc/nodetally/config.toml")
_PREFIX = "NODETALLY_"
_MAX_FILE_BYTES = 1 << 20
# By pydantic's type of error.
_PLAINER = {
    "missing": "this must be given",
    "model_type": "each check is a table of its own, like [checks.scratch]",
    "too_long": "more than the limit of 64",
}
_TABLES: Mapping[str, type[BaseModel]] = {
    "checks": SiteCheck,
    "slurm": SlurmSettings,
    "baseline": Baseline,
    "repair": RepairSettings,
}

Keys = tuple[str, ...]


class SettingsError(Exception):
    """Wrong settings; each argument is a message that names the place, the key and the cause."""


@dataclass(frozen=True)
class Loaded:
    """Settings, and the origin of every value that is not a default."""

    settings: Settings
    origins: Mapping[Keys, str]
    file: Path | None

    @property
    def remarks(self) -> list[str]:
        """What is valid, and probably not meant. In TOML, a line below a table belongs to it."""
        return [
            f"{origin}: {keys[1]} is below [{keys[0]}], so it is no setting. {_move_up(keys[1])}"
            for keys, origin in self.origins.items()
            if keys[0] in ("labels", "resources", "types") and origin == str(self.file)
            if len(keys) == 2 and keys[1] in Settings.model_fields and keys[1] != "node"
        ]


@dataclass
class _Layers:
    values: dict[str, Any] = field(default_factory=dict)
    origins: dict[Keys, str] = field(default_factory=dict)

    def put(self, keys: Keys, value: object, origin: str) -> None:
        table = self.values
        for key in keys[:-1]:
            if not isinstance(table.get(key), dict):
                table[key] = {}
            table = table[key]
        table[keys[-1]] = value
        self.origins[keys] = origin

    def origin(self, keys: Keys) -> str:
        related = (o for k, o in reversed(self.origins.items()) if k[: len(keys)] == keys[: len(k)])
        return self.origins.get(keys) or next(related, "default")


def load(
    config: Path | None, environ: Mapping[str, str], flags: Sequence[tuple[Keys, object, str]] = ()
) -> Loaded:
    """Gather and check the settings. A flag is its keys, its value and its name."""
    file = config or _default_file(environ)
    layers = _Layers()
    if file is not None:
        for keys, value in _leaves(_read_file(file)):
            layers.put(keys, value, str(file))
    for name, value in sorted(environ.items()):
        if variable_keys := _variable_keys(name, value, layers.values):
            layers.put(variable_keys, value, name)
    for keys, value, flag in flags:
        layers.put(keys, value, flag)
    try:
        return Loaded(Settings.model_validate(layers.values), layers.origins, file)
    except ValidationError as error:
        # A default that depends on other settings fails along with them, and needs no message.
        errors = [e for e in error.errors() if e["type"] != "default_factory_not_called"]
        raise SettingsError(*(_explain(details, layers) for details in errors)) from None


def _default_file(environ: Mapping[str, str]) -> Path | None:
    if named := environ.get(f"{_PREFIX}CONFIG"):
        return Path(named)
    try:
        return DEFAULT_FILE if DEFAULT_FILE.exists() else None
    except OSError:
        return DEFAULT_FILE


def _read_file(file: Path) -> dict[str, Any]:
    try:
        with file.open("rb") as stream:
            content = stream.read(_MAX_FILE_BYTES + 1)
        if len(content) > _MAX_FILE_BYTES:
            raise SettingsError(f"{file}: larger than the limit of 1 MiB")
        return tomllib.loads(content.decode("utf-8-sig"), parse_float=Decimal)
    except OSError as error:
        raise SettingsError(f"{file}: cannot be read: {error.strerror}") from None
    except UnicodeDecodeError:
        raise SettingsError(f"{file}: not UTF-8 text; save it as UTF-8") from None
    except (ValueError, ArithmeticError, RecursionError) as error:
        raise SettingsError(f"{file}: not valid TOML: {error}{_line(content, error)}") from None


def _line(content: bytes, error: Exception) -> str:
    """The line that the parser complains of, which holds the key."""
    number = str(error).partition("at line ")[2].partition(",")[0]
    lines = content.decode("utf-8-sig").split("\n")
    line = lines[int(number) - 1] if number.isdecimal() else ""
    return f": {line.strip()[:80]}" if line.strip() else ""


def _leaves(table: dict[str, Any], above: Keys = ()) -> Iterator[tuple[Keys, object]]:
    for key, value in table.items():
        if isinstance(value, dict) and value and len(above) < 2:
            yield from _leaves(value, (*above, key))
        else:
            yield (*above, key), value


def _variable_keys(name: str, value: str, existing: dict[str, Any]) -> Keys | None:
    """`NODETALLY_LIMITS__GPU` is `("limits", "GPU")`. An empty variable counts as unset."""
    # An empty token or TLS variable is an error, so that a broken template cannot open the daemon.
    unset = not value and not name.startswith((f"{_PREFIX}TOKEN", f"{_PREFIX}TLS"))
    if not name.startswith(_PREFIX) or name == f"{_PREFIX}CONFIG" or unset:
        return None
    first, *rest = name.removeprefix(_PREFIX).split("__")
    if first.lower() not in Settings.model_fields:
        # Kubernetes sets NODETALLY_PORT and the like for a Service of that name, so only a near
        # miss is taken for a slip.
        return (first.lower(),) if closest(first, Settings.model_fields, cutoff=0.85) else None
    # Variables are written in capitals, whatever the case of the key that they stand for.
    tables = (existing.get(first.lower()), existing.get("resources"))
    known = [key for table in tables if isinstance(table, dict) for key in table]
    if first.lower() in ("limits", "reserved"):
        known += detected_resources()
    spellings = {key.lower(): key for key in known}
    keep_case = first.lower() == "types"
    return first.lower(), *(
        spellings.get(key.lower()) or (key.lower() if key.isupper() and not keep_case else key)
        for key in rest
    )


def _move_up(name: str) -> str:
    return f"If you mean the setting {name}, move it above the first [table]"


def _explain(details: ErrorDetails, layers: _Layers) -> str:
    keys = tuple(key for key in details["loc"] if isinstance(key, str) and key != "[key]")
    error = details.get("ctx", {}).get("error")
    if isinstance(error, EntryError):
        keys += error.keys
    misplaced = _move_up(keys[-1])
    if details["type"] == "extra_forbidden":
        table = (
            CardBaseline if keys[:2] == ("baseline", "cards") else _TABLES.get(keys[0], Settings)
        )
        cause = f"unknown setting; {suggest(keys[-1], table.model_fields)}"
        if keys[-1] in Settings.model_fields:
            cause += f". {misplaced}"
    elif keys == ("slurm",):
        cause = 'this must be a table, with a line such as isolate = "gpu"'
    elif keys == ("repair",):
        cause = 'this must be a table, with a line such as test = ["dcgmi", "diag", "-r", "2"]'
    elif keys[0] == "baseline" and details["type"] in ("model_type", "dict_type"):
        cause = "this must be a table; `nodetally baseline` prints lines of the right form"
    elif details["type"] in _PLAINER:
        cause = _PLAINER[details["type"]]
    elif len(keys) == 2 and keys[1] in Settings.model_fields and keys[1] != "node":
        cause = f"{error}. {misplaced}"
    elif error is not None:
        cause = str(error)
    else:
        cause = f"{details['msg'].replace('Input should', 'this must')}, not {details['input']!r}"
    return f"{layers.origin(keys)}: {'.'.join(keys)}: {cause}"
