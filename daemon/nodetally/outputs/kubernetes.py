"""Node labels and extended resources, as a Node Feature Discovery file or as a node patch."""

import json
import math
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from nodetally.api import Device, Node
from nodetally.api.node import LABEL_PREFIX, TYPE_PREFIX
from nodetally.api.quantity import exact
from nodetally.offers.totals import device_labels
from nodetally.outputs import selection
from nodetally.outputs.export import Export
from nodetally.text import as_label
from nodetally.verdicts import failed_probes
from nodetally_probes.vendors import all_vendors

# Long enough for a restart or an upgrade to pass unnoticed.
LIFETIME = timedelta(minutes=10)
_LONGEST_NAME = 51


class Format(StrEnum):
    """A feature file, or a merge patch for the node's `status`."""

    NFD = "nfd"
    PATCH = "patch"


def labels(node: Node) -> dict[str, str]:
    """The map's labels, and per type the integers that node affinity can compare."""
    theirs = tuple(filter(None, (vendor.quirks.label_prefix for vendor in all_vendors().values())))
    found = {k: v for k, v in node.resources.labels.items() if not k.startswith(theirs)}
    by_type: dict[str, list[Device]] = {}
    for device in selection.matching(node, None):
        for name in selection.types_of(device):
            by_type.setdefault(as_label(name, _LONGEST_NAME), []).append(device)
    for name, devices in by_type.items():
        offered = math.ceil(node.resources.allocatable[devices[0].resource or ""])
        key = f"{LABEL_PREFIX}{name}"
        found[f"{key}.count"] = str(len(devices))
        found[f"{key}.allocatable"] = str(min(sum(d.allocatable for d in devices), offered))
        # The label has the smallest size, so that it is true of whichever device a pod gets.
        if least := min(device.memory_bytes or 0 for device in devices):
            found[f"{key}.memory-mib"] = str(least >> 20)
    return dict(sorted({**found, **extended_resources(node)}.items()))


def extended_resources(node: Node) -> dict[str, str]:
    """Kubernetes counts in whole numbers, so whatever can be shared is counted in thousandths."""
    accelerators = {group.resource for group in node.resources.accelerators}
    found = {}
    for name, amount in node.resources.allocatable.items():
        if name in ("CPU", "memory") or name.startswith(TYPE_PREFIX):
            continue
        key = LABEL_PREFIX + as_label(name.lower() if name in accelerators else name, _LONGEST_NAME)
        fractional = node.resources.capacity[name] % 1 or node.ceilings.get(name, 0) % 1
        if name in accelerators or fractional:
            found[f"{key}-milli"] = str(int(exact(amount) * 1000))
        else:
            found[key] = str(amount)
    return found


def feature_file(found: dict[str, str], now: datetime) -> str:
    """The expiry covers only the lines after it, so it comes first."""
    expiry = (now + LIFETIME).astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
    return f"# +expiry-time={expiry}\n" + "".join(f"{k}={v}\n" for k, v in found.items())


def render(node: Node, format: Format, now: datetime) -> Export:
    """The text that `nodetally export kubernetes` prints."""
    # A failed driver counts as an answer, since printing nothing would leave the
    # old count in the cluster.
    failed = failed_probes(node)
    selection.require_certainty(node, settled=[probe.name for probe in failed])
    found = labels(node)
    notes = [f"{probe.name} {probe.state}, so its devices are not offered" for probe in failed]
    notes += selection.notes_on(node)
    notes += [f"{key} is left to its owner" for key in node.resources.labels if key not in found]
    notes += [
        f"{amount} {name} is rounded down to a thousandth"
        for name, amount in node.resources.allocatable.items()
        if exact(amount) * 1000 % 1 and name != "CPU"
    ]
    if format is Format.NFD:
        return Export(feature_file(found, now), notes)
    # The kubelet copies capacity over allocatable, so both must hold what is on offer.
    listed = {device.resource for device in node.devices if device.resource}
    resources = {f"{LABEL_PREFIX}{name.lower()}-milli": "0" for name in sorted(listed)}
    resources |= extended_resources(node)
    # A merge patch keeps what it does not name, so labels that the listed devices may have had
    # earlier are set to null.
    earned = {*resources, *device_labels(replace(d, in_capacity=True) for d in node.devices[:1])}
    for name in {name for device in node.devices for name in selection.types_of(device)}:
        key = LABEL_PREFIX + as_label(name, _LONGEST_NAME)
        earned |= {f"{key}.count", f"{key}.allocatable", f"{key}.memory-mib"}
    status = {"capacity": resources, "allocatable": resources}
    patch = {"metadata": {"labels": {**dict.fromkeys(sorted(earned)), **found}}, "status": status}
    return Export(json.dumps(patch, indent=2) + "\n", notes, is_json=True)
