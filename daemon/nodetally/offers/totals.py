"""Adding devices up into what is allocatable, and into labels."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from decimal import Decimal

from nodetally.api import AcceleratorGroup, Device, Health, Node
from nodetally.api.node import LABEL_PREFIX, TYPE_LABEL, TYPE_PREFIX
from nodetally.api.quantity import exact, plain
from nodetally.offers.masks import apply_masks
from nodetally.text import as_label
from nodetally.verdicts import with_devices
from nodetally_probes.vendors import masks_in


def on_offer(node: Node, environ: Mapping[str, str]) -> Node:
    """The node with `allocatable` lowered to what its devices can take under these variables.

    The merge ends with this, and a command that has variables of its own applies it again.
    """
    devices = apply_masks(node.devices, environ)
    groups = groups_of(devices)
    _, usable = totals_of(groups)
    allocatable = dict(node.resources.allocatable)
    for name, most in allocatable.items():
        if node.resources.cordoned or node.health is Health.UNHEALTHY:
            allocatable[name] = 0
        elif name in usable:
            left = max(usable[name] - exact(node.reserved.get(name, 0)), Decimal(0))
            allocatable[name] = plain(min(left, exact(most)))
    resources = replace(node.resources, allocatable=allocatable, accelerators=groups)
    node = replace(node, resources=resources, masks=(*node.masks, *masks_in(environ)))
    return with_devices(node, devices)


def device_labels(devices: Iterable[Device]) -> dict[str, str]:
    """Labels for what all of these devices have in common, and for nothing else."""
    counted = [device for device in devices if device.in_capacity]
    # A card that died before it gave its name takes no job, so it must not cost
    # other cards a label.
    named = [device for device in counted if device.is_identified]
    facts: dict[str, set[object]] = {
        TYPE_LABEL: {device.type for device in named},
        f"{LABEL_PREFIX}vendor": {device.vendor for device in counted},
        f"{LABEL_PREFIX}product": {device.product for device in named},
        f"{LABEL_PREFIX}memory-mib": {d.memory_bytes and d.memory_bytes >> 20 for d in named},
        f"{LABEL_PREFIX}compute-capability": {device.compute_capability for device in named},
    }
    for device in counted:
        key = f"{LABEL_PREFIX}{device.vendor}.driver-version"
        facts.setdefault(key, set()).add(device.driver_version)
    return {
        key: as_label(str(*values))
        for key, values in facts.items()
        if len(values) == 1 and None not in values
    }


def groups_of(devices: Iterable[Device]) -> tuple[AcceleratorGroup, ...]:
    """The devices in capacity, with those that are alike counted together."""
    groups: dict[tuple[str, str, str | None, str | None, int | None], list[bool]] = {}
    for device in devices:
        if device.in_capacity and device.resource:
            key = (device.vendor, device.resource, device.type, device.product, device.memory_bytes)
            groups.setdefault(key, []).append(device.allocatable)
    return tuple(AcceleratorGroup(*key, len(flags), sum(flags)) for key, flags in groups.items())


def totals_of(groups: Sequence[AcceleratorGroup]) -> tuple[Counter[str], Counter[str]]:
    """Capacity and allocatable, before limits. A type is 1 however many devices have it."""
    counted: Counter[str] = Counter()
    usable: Counter[str] = Counter()
    for group in groups:
        counted[group.resource] += group.capacity
        usable[group.resource] += group.allocatable
    for group in groups:
        if group.type:
            name = f"{TYPE_PREFIX}{group.type}"
            counted[name] = 1
            usable[name] = max(usable[name], min(group.allocatable, 1))
    return counted, usable
