"""Who else offers the node's GPUs. The scheduler would not notice, and give a GPU to two pods."""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

from nodetally.api.node import LABEL_PREFIX
from nodetally.schedulers.kubernetes.dra.gpus import DRIVER, OfferedGpu
from nodetally.schedulers.kubernetes.dra.slices import attribute
from nodetally.schedulers.kubernetes.patches import Json
from nodetally_probes.vendors import all_vendors

# A rival that restarts is out of sight for a moment, and for longer when the kubelet restarts.
_RETURN_SECONDS, _RETURN_AFTER_KUBELET_SECONDS = 15, 90
# After a reboot we may be back before a rival is, so an annotation on the Node records the rivals.
_ANNOTATION = f"{LABEL_PREFIX}offered-elsewhere"
# The attributes by which other drivers say which card a device is.
_NAMING = ("uuid", "parentuuid", "pcibusid", "pciaddress", "pciaddr")

# Who offers what: ("vendor", its name) for all of a vendor's GPUs, ("card", a UUID or an address).
Taken = Mapping[tuple[str, str], str]


def taken(node: Json, slices: Iterable[Json]) -> Taken:
    """What others offer, according to the Node object and the node's ResourceSlices."""
    return dict((*_by_plugins(node), *_by_drivers(slices)))


def recorded(node: Json) -> Taken:
    """What was taken when an adapter last looked."""
    try:
        rows = json.loads(node["metadata"]["annotations"][_ANNOTATION])
        return {(kind, name): who for kind, name, who in rows}
    except (KeyError, ValueError, TypeError):
        return {}


def record(found: Taken) -> Json:
    """The patch of the Node that `recorded` reads back."""
    rows = sorted([*key, who] for key, who in found.items())
    return {"metadata": {"annotations": {_ANNOTATION: json.dumps(rows) if rows else None}}}


def rival_of(gpu: OfferedGpu, found: Taken) -> str | None:
    """Who else offers a GPU."""
    return _rival(gpu.device.vendor, (gpu.uuid, gpu.card, gpu.device.pci_address), found)


def rival_of_entry(entry: Json, found: Taken) -> str | None:
    """Who else offers a device of our slice."""
    names = (attribute(entry, name) for name in ("uuid", "card", "pciAddress"))
    return _rival(attribute(entry, "vendor"), names, found)


class Rivals:
    """Remembers a rival until it has had time to come back."""

    def __init__(self) -> None:
        self._seen: dict[tuple[str, str], tuple[str, float]] = {}
        self.kubelet_started_at = -math.inf

    def next(self, found: Taken, now: float) -> Taken:
        """What is taken now, or was a moment ago."""
        is_settling = now < self.kubelet_started_at + _RETURN_AFTER_KUBELET_SECONDS
        self._seen = {
            key: (who, at)
            for key, (who, at) in self._seen.items()
            if is_settling or now < at + _RETURN_SECONDS
        } | {key: (who, now) for key, who in found.items()}
        return {key: who for key, (who, _) in self._seen.items()}


def _rival(vendor: str, names: Iterable[str | None], found: Taken) -> str | None:
    keys = [("vendor", vendor), *(("card", name.lower()) for name in names if name)]
    return next((found[key] for key in keys if key in found), None)


def _by_plugins(node: Json) -> Iterator[tuple[tuple[str, str], str]]:
    # Capacity counts too, because a plugin still owns the GPUs that it calls unhealthy.
    parts = (node.get("status", {}).get(part, {}) for part in ("capacity", "allocatable"))
    offered = sorted({name for part in parts for name, amount in part.items() if amount != "0"})
    for vendor in all_vendors().values():
        for name in offered:
            if (own := vendor.quirks.containers) and _matches(name, own.plugin_resources):
                yield ("vendor", vendor.maker), f"the device plugin of {name}"


def _by_drivers(slices: Iterable[Json]) -> Iterator[tuple[tuple[str, str], str]]:
    for spec in (found["spec"] for found in slices):
        if spec["driver"] == DRIVER or not spec.get("devices"):
            continue
        who = f"the DRA driver {spec['driver']}"
        for vendor in all_vendors().values():
            if (own := vendor.quirks.containers) and _matches(spec["driver"], own.dra_drivers):
                yield ("vendor", vendor.maker), who
        for entry in spec["devices"]:
            for name in entry.get("attributes", ()):
                if name.rpartition("/")[2].lower() in _NAMING:
                    yield ("card", str(attribute(entry, name)).lower()), who


def _matches(name: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(name, pattern) for pattern in patterns)
