"""The claims that are prepared: one CDI file each, which is also all that is remembered of them.

The files last until the host is restarted, and so do the numbers of the devices in them.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import Any, NamedTuple

from nodetally.schedulers.kubernetes.dra.cdi import RUNTIME_FOLDER, Access
from nodetally.schedulers.kubernetes.dra.claims import ClaimError, Grant
from nodetally.schedulers.kubernetes.dra.gpus import DRIVER, Gpus, gpu_named
from nodetally.schedulers.kubernetes.patches import Json
from nodetally.system.files import replace_file
from nodetally.text import is_dns_name

_KIND = f"{DRIVER}/claim"
_RECORD = f"{DRIVER}/prepared"
# The first CDI version that has annotations.
_VERSION = (0, 6, 0)


class Holding(NamedTuple):
    """One device of the slice, as a claim holds it."""

    claim: str
    request: str
    name: str
    card: str
    cdi_id: str
    is_admin: bool


def cdi_spec(
    uid: str,
    claim: str,
    granted: Sequence[Grant],
    shares: Mapping[str, Fraction],
    accesses: Mapping[str, Access],
) -> Json:
    """A CDI device for each GPU of a claim. `shares` and `accesses` are by the GPU's name."""
    gpus = {grant.gpu.name: grant.gpu for grant in granted}
    # A container may take several of the GPUs, but a variable has only one value. The smallest
    # share is safe for all of them.
    variables = [f"NODETALLY_GPU_SHARE={float(min(shares.values())):g}"]
    if memory := min(int(shares[name] * (g.device.memory_bytes or 0)) for name, g in gpus.items()):
        variables.append(f"NODETALLY_GPU_MEMORY_BYTES={memory}")
    own: Json = {"env": variables}
    devices = [
        {"name": f"{uid}-{name}", "containerEdits": _joined([accesses[name].edits, own])}
        for name in gpus
    ]
    held = [
        Holding(claim, g.request, g.name, g.gpu.card, f"{_KIND}={uid}-{g.gpu.name}", g.is_admin)
        for g in granted
    ]
    return {
        "cdiVersion": ".".join(map(str, max(_VERSION, *(a.version for a in accesses.values())))),
        "kind": _KIND,
        "annotations": {_RECORD: json.dumps([holding._asdict() for holding in held])},
        "devices": devices,
        "containerEdits": _joined(access.common for access in accesses.values()),
    }


def _joined(edits: Iterable[Mapping[str, Any]]) -> Json:
    """Several sets of edits as one, in which no hook runs twice."""
    joined: Json = {}
    for kind, items in (pair for each in edits for pair in each.items()):
        before = joined.get(kind, [])
        joined[kind] = before + [item for item in items if item not in before]
    return joined


def outdated(held: Sequence[Holding], gpus: Gpus, shards: int) -> dict[str, str]:
    """The cards that a claim holds under a name which is no longer offered, each with that claim.

    The scheduler thinks that a card's new names are free, so the card must not be offered until the
    claim has ended.
    """
    return {h.card: h.claim for h in held if not gpu_named(gpus, h.name, shards)}


class Prepared:
    """The CDI files of the prepared claims. Every method may raise OSError."""

    def __init__(self, root: Path) -> None:
        self._folder = root / RUNTIME_FOLDER

    def read(self, uid: str) -> list[Holding]:
        """What a claim holds; empty if the claim is not prepared."""
        return list(_holdings(self._file(uid)))

    def held(self) -> list[Holding]:
        """What all claims hold, except claims with admin access."""
        files = sorted(self._folder.glob(f"{DRIVER}-*.json"))
        return [holding for file in files for holding in _holdings(file) if not holding.is_admin]

    def write(self, uid: str, spec: Json) -> None:
        """Write a claim's file, so that the runtime sees it whole or not at all."""
        self._folder.mkdir(parents=True, exist_ok=True)
        replace_file(self._file(uid), json.dumps(spec, indent=1) + "\n", flush=False)

    def remove(self, uid: str) -> None:
        """Remove a claim's file, if it exists."""
        self._file(uid).unlink(missing_ok=True)

    def _file(self, uid: str) -> Path:
        if not is_dns_name(uid):
            raise ClaimError(f"{uid!r} is not the UID of a claim")
        return self._folder / f"{DRIVER}-{uid}.json"


def _holdings(file: Path) -> Iterator[Holding]:
    # A damaged file is of no use to the runtime either, and is written anew when the kubelet asks.
    # An unreadable file may well hold a GPU, so that error is raised.
    with contextlib.suppress(FileNotFoundError, ValueError, LookupError, TypeError):
        records = json.loads(json.loads(file.read_text())["annotations"][_RECORD])
        yield from [Holding(*(record[name] for name in Holding._fields)) for record in records]
