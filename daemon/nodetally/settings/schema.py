"""Every setting, with its default."""

import json
import os
from collections.abc import Callable
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, PlainValidator, model_validator

from nodetally.settings import values
from nodetally.settings.baseline import Baseline
from nodetally.settings.values import EntryError
from nodetally.text import suggest
from nodetally_probes.vendors import broken_plugins

SYSTEM_STATE_DIR = Path("/var/lib/nodetally")

_NEEDS = {
    "profiling": "keep_open",
    "tls_key_file": "tls_cert_file",
    "tls_client_ca_file": "tls_cert_file",
    "client_key_file": "client_cert_file",
}

_Duration = Annotated[float, PlainValidator(values.duration)]
_CardCommand = Annotated[tuple[str, ...], PlainValidator(values.card_command)]
_Path = Annotated[Path, PlainValidator(values.path)]


def _table(read: Callable[[str, object], object]) -> PlainValidator:
    """A table whose values are read in the light of their keys."""

    def validate(table: object) -> dict[str, object]:
        if not isinstance(table, dict):
            raise ValueError("this must be a table of key = value lines")
        result = {}
        for key, value in table.items():
            try:
                result[key] = read(key, value)
            except ValueError as error:
                raise EntryError((key, *getattr(error, "keys", ())), error) from None
        return result

    return PlainValidator(validate)


def _reserved_amount(name: str, value: object) -> Decimal:
    detected = name.lower() in map(str.lower, values.detected_resources())
    return (values.detected_amount if detected else values.custom_amount)(name, value)


def _default_state_dir() -> Path:
    if SYSTEM_STATE_DIR.is_dir():
        return SYSTEM_STATE_DIR
    home = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(home, "nodetally").absolute()


def _default_max_age(settings: dict[str, Any]) -> float:
    return float(2 * (settings["interval"] + settings["deadline"]))


def _empty() -> Any:
    return Field(default_factory=dict)


class SiteCheck(BaseModel):
    """A table under `[checks]`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    command: Annotated[tuple[str, ...], PlainValidator(values.command)]
    interval: _Duration = 60.0
    timeout: _Duration = 10.0


class SlurmSettings(BaseModel):
    """The table `[slurm]`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    isolate: Literal["node", "gpu"] = "node"


class RepairSettings(BaseModel):
    """The table `[repair]`."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    reset: _CardCommand = ()
    test: _CardCommand = ()
    reboot: _CardCommand = ()
    reset_timeout: _Duration = 300.0
    test_timeout: _Duration = 3600.0


class Settings(BaseModel):
    """Checked settings. Durations are in seconds."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    listen: Annotated[values.Address, PlainValidator(values.address)] = values.Address(
        "127.0.0.1", 24790
    )
    interval: _Duration = 5.0
    deadline: _Duration = 5.0
    init_deadline: _Duration = 60.0
    max_age: _Duration = Field(default_factory=_default_max_age)
    grace: Annotated[float, PlainValidator(values.duration_or_zero)] = Field(
        default_factory=lambda settings: 12 * settings["interval"]
    )
    slow_after: _Duration = 600.0
    enforce: bool = True
    recovery_polls: Annotated[int, PlainValidator(values.count)] = 3
    keep_open: bool = True
    sensors: bool = True
    processes: bool = False
    profiling: bool = False
    kernel_log: bool = True
    scope: Literal["host", "cgroup"] = "host"
    container: Annotated[bool | None, BeforeValidator(values.auto_or_bool)] = None
    node: Annotated[str | None, Field(min_length=1, max_length=253)] = None
    host_root: Annotated[Path, PlainValidator(values.directory)] = Path("/")
    copy_device_files: bool = False
    pod_resources_socket: _Path | None = None
    state_dir: _Path = Field(default_factory=_default_state_dir)
    exclude: Annotated[tuple[str, ...], PlainValidator(values.device_names)] = ()
    feature_file: _Path | None = None
    log_format: Literal["text", "json"] = "text"
    demo: bool = False

    token_file: _Path | None = None
    tls_cert_file: _Path | None = None
    tls_key_file: _Path | None = None
    tls_client_ca_file: _Path | None = None
    # For commands.
    ca_file: _Path | None = None
    client_cert_file: _Path | None = None
    client_key_file: _Path | None = None

    limits: Annotated[dict[str, Decimal], _table(values.detected_amount)] = _empty()
    resources: Annotated[dict[str, Decimal], _table(values.custom_amount)] = _empty()
    reserved: Annotated[dict[str, Decimal], _table(_reserved_amount)] = _empty()
    labels: Annotated[dict[str, str], _table(values.label)] = _empty()
    types: Annotated[dict[str, str], _table(values.type_name)] = _empty()
    expect: Annotated[dict[str, int], _table(values.expected_count)] = _empty()
    policy: Annotated[dict[str, str], _table(values.effect)] = _empty()
    probes: Annotated[dict[str, dict[str, str]], _table(values.probe_table)] = _empty()
    checks: dict[Annotated[str, PlainValidator(values.check_name)], SiteCheck] = Field(
        default_factory=dict, max_length=64
    )
    slurm: SlurmSettings = SlurmSettings()
    baseline: Baseline = Baseline()
    repair: RepairSettings = RepairSettings()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.max_age <= self.interval:
            cause = f"it must be longer than interval ({self.interval:g}s), or data is never fresh"
            raise EntryError(("max_age",), cause)
        for name, needs in _NEEDS.items():
            if getattr(self, name) and not getattr(self, needs):
                raise EntryError((name,), f"it has no effect without {needs}")
        for name in self.reserved:
            known = (*values.detected_resources(), *self.resources)
            if name not in known and not broken_plugins():
                raise EntryError(("reserved", name), f"no such resource; {suggest(name, known)}")
        return self

    def shareable(self) -> dict[str, Any]:
        """As JSON data. Settings hold the paths of secrets, and never the secrets."""
        # A command's arguments often hold a password.
        checks = {n: {**dict(c), "command": c.command[:1]} for n, c in self.checks.items()}
        baseline = self.baseline.model_dump(exclude_defaults=True)
        repair = {k: v[:1] if isinstance(v, tuple) else v for k, v in self.repair if v}
        tables = dict(checks=checks, slurm=dict(self.slurm), baseline=baseline, repair=repair)
        data: dict[str, Any] = json.loads(json.dumps(dict(self) | tables, default=str))
        return data

    @property
    def scheme(self) -> str:
        """How the daemon is spoken to."""
        return "https" if self.tls_cert_file else "http"

    @property
    def state_folder(self) -> Path:
        """Where state is kept. A demo's stays apart from the real node's."""
        return self.state_dir / "demo" if self.demo else self.state_dir

    @property
    def drained_file(self) -> Path:
        """Slurm's hooks keep this file for the daemon while they have the node drained."""
        return self.state_folder / "drained-in-slurm"

    @property
    def unclean_file(self) -> Path:
        """Where Slurm's hooks tell the daemon of a drain for GPUs that a job has not left clean."""
        return self.state_folder / "unclean-in-slurm.json"
