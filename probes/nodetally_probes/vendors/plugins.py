"""Vendors from other distributions. A plug-in that is broken costs only itself."""

import contextlib
import os
import re
import sys
import time
from collections.abc import Collection, Sequence
from dataclasses import replace
from importlib.metadata import EntryPoint, entry_points

from nodetally_probes import launch
from nodetally_probes.api import Model, Vendor
from nodetally_probes.api.report import MAX_SLOTS
from nodetally_probes.linux.children import Child

GROUP = "nodetally.probes"
_IMPORT_SECONDS = 5
# A vendor's name and its resource become parts of file names, labels and schedulers' settings.
_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")
_RESOURCE = re.compile(r"(?!(?i:cpu|memory)$)[A-Za-z][A-Za-z0-9_]*")
_TUPLES = {
    "classes": int,
    "id_ranges": range,
    "drivers": str,
    "device_nodes": str,
    "visibility_variables": str,
}


def load_plugins(taken: Collection[str]) -> tuple[dict[str, Vendor], dict[str, str]]:
    """The vendors that load, and the trouble with each of the others, by name."""
    vendors: dict[str, Vendor] = {}
    broken: dict[str, str] = {}
    entries = _entries()
    dangers = _try_importing(entries)
    for entry in entries:
        try:
            if entry.name in taken or entry.name in vendors:
                raise ValueError("another vendor has this name")
            if entry.name in dangers:
                raise ImportError(dangers[entry.name])
            # Standard output is for a command's data.
            with contextlib.redirect_stdout(sys.stderr):
                vendors[entry.name] = _checked(entry.name, entry.load())
        except (Exception, SystemExit) as error:  # The isolation boundary: this is others' code.
            cause = f"{type(error).__name__}: {error}"
            broken[entry.name] = f"the plug-in {entry.name} ({entry.value}) is left out: {cause}"
    return vendors, broken


def load_plugin(name: str) -> Vendor:
    """One plug-in, in a child process, where nothing else is at stake."""
    return _checked(name, next(entry for entry in _entries() if entry.name == name).load())


def _entries() -> list[EntryPoint]:
    return sorted(entry_points(group=GROUP), key=lambda entry: (entry.name, entry.value))


def _try_importing(entries: Sequence[EntryPoint]) -> dict[str, str]:
    """Import each plug-in in a throwaway process. Returns why some must not be imported here."""
    trials, dangers = {}, {}
    for name in {entry.name for entry in entries}:
        # If no process can be started, the plug-in is imported untested, or its
        # devices would be lost.
        with contextlib.suppress(OSError):
            command = [*launch.COMMAND, "--import", name]
            trials[name] = Child(command, launch.with_import_path(os.environ))
    give_up = time.monotonic() + _IMPORT_SECONDS
    for name, trial in trials.items():
        if (status := trial.wait(give_up - time.monotonic())) is None:
            trial.kill()
            dangers[name] = f"importing it takes more than {_IMPORT_SECONDS}s"
        elif status != launch.SURVIVED and (status == 0 or launch.is_crash(status)):
            dangers[name] = f"importing it ends the process with status {status}"
    return dangers


def _checked(name: str, vendor: object) -> Vendor:
    if not isinstance(vendor, Vendor):
        raise TypeError("its entry point is not a nodetally_probes.api.Vendor")
    if vendor.name != name or not _NAME.fullmatch(name):
        raise ValueError("the Vendor and its entry point need one name, of a-z, 0-9 and hyphens")
    if not _RESOURCE.fullmatch(vendor.resource):
        raise ValueError(f"{vendor.resource!r} cannot name an accelerator's resource")
    for field, kind in _TUPLES.items():
        value = getattr(vendor, field)
        if not isinstance(value, tuple | list) or not all(isinstance(x, kind) for x in value):
            raise TypeError(f"{field} must be a tuple of {kind.__name__}")
    for model in vendor.models.values():
        match model:
            case Model(str() | None, int() | None, int(cores)) if 0 <= cores <= MAX_SLOTS:
                continue
        raise TypeError("each of models must be a Model of a name, bytes and a number of cores")

    def type_of(product: str) -> str | None:
        try:
            found = vendor.type_of(product)
        # The plug-in's function runs inside the merge, which serves every other vendor too.
        except Exception:
            return None
        return found if isinstance(found, str) else None

    return replace(vendor, type_of=type_of)
