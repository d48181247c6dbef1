"""Arguments for `ray start`, which takes whole numbers only and one kind of device per resource."""

import json
import math
import shlex
from collections.abc import Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from enum import StrEnum

from nodetally.api import Device, Node, RefusedError
from nodetally.api.node import TYPE_PREFIX
from nodetally.api.quantity import exact, plain
from nodetally.offers.totals import device_labels
from nodetally.outputs import selection
from nodetally.outputs.export import Export
from nodetally.outputs.variables import Ids, visibility
from nodetally_probes.api import Vendor
from nodetally_probes.vendors import all_vendors

# Resources that Ray takes only through a flag of their own.
FLAGS = {"CPU": "num-cpus", "GPU": "num-gpus", "memory": "memory"}
_STORE_ON_TOP = "Ray's object store comes on top of --memory; size it with --object-store-memory"


class Format(StrEnum):
    """`shell` is the arguments; `env` is the variables that must go with them."""

    SHELL = "shell"
    ENV = "env"
    JSON = "json"
    KUBERAY = "kuberay"
    KUBERAY_GROUP = "kuberay-group"


@dataclass
class RayNode:
    """One Ray node, as it is put together."""

    resources: dict[str, int | float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    env: dict[str, str] = field(default_factory=dict)
    unset: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    # Whether the host has a type that this node lacks, which Ray's own detection may add.
    has_foreign_type: bool = False
    # The devices that the node can hand to tasks.
    devices: list[Device] = field(default_factory=list)

    def offer(self, name: str, amount: Decimal) -> None:
        """Ray refuses a fractional total, so the true share goes into a second resource."""
        self.resources[name] = math.ceil(amount)
        if amount % 1:
            milli = self.resources[f"{name}_milli"] = max(int(amount * 1000), 1)
            rounded = "" if milli == amount * 1000 else " (rounded to a thousandth)"
            self.notes.append(
                f"Ray takes whole totals only, so {plain(amount)} {name} is exported as "
                f"{math.ceil(amount)} with {name}_milli: {milli}{rounded}, "
                "which holds back only the tasks that ask for it"
            )

    def parameters(self) -> dict[str, str]:
        """Flags without their dashes."""
        flags = {FLAGS[name]: str(self.resources[name]) for name in FLAGS if name in self.resources}
        custom = {name: amount for name, amount in self.resources.items() if name not in FLAGS}
        flags["resources"] = json.dumps(custom, separators=(",", ":"))
        if self.labels:
            flags["labels"] = ",".join(f"{key}={value}" for key, value in self.labels.items())
        return flags

    def arguments(self) -> list[str]:
        """For `ray start`."""
        return [f"--{flag}={value}" for flag, value in self.parameters().items()]


def plan(
    node: Node, vendor: str | None = None, type: str | None = None, ids: Ids = Ids.UUID
) -> RayNode:
    """Raises RefusedError if a choice is needed, and CannotTellError rather than guess."""
    chosen = selection.for_export(node, vendor, type)
    everything, resources = selection.matching(node, None), node.resources
    # Ray detects for itself whatever it is not told, excluded devices included.
    told = ["GPU", *(v.resource for v in all_vendors().values() if v.quirks.ray_misdetects)]
    ray = RayNode(dict.fromkeys([*told, *filter(None, (d.resource for d in node.devices))], 0))
    ray.notes += selection.notes_on(node)
    given = ray.devices
    for name, amount in resources.allocatable.items():
        if any(device.resource == name for device in everything):
            given += _add_devices(ray, node, name, [d for d in chosen if d.resource == name], ids)
        elif name in FLAGS:
            # Without a limit or a cgroup scope, Ray sizes itself, since it may run
            # in another container.
            if amount != resources.capacity[name] or node.scope == "cgroup":
                ray.offer(name, exact(amount))
                if name == "memory":
                    ray.notes.append(_STORE_ON_TOP)
        elif not name.startswith(TYPE_PREFIX):
            ray.offer(name, exact(amount))

    for_all = device_labels(everything)
    ray.labels = {key: value for key, value in resources.labels.items() if key not in for_all}
    ray.labels = dict(sorted({**device_labels(given), **ray.labels}.items()))
    ray.has_foreign_type = bool(given) and any(
        f"{TYPE_PREFIX}{device.type}" not in ray.resources for device in node.devices if device.type
    )
    return ray


def _add_devices(
    ray: RayNode, node: Node, resource: str, chosen: Sequence[Device], ids: Ids
) -> list[Device]:
    """Add one resource's devices, and return those that the Ray node gets."""
    in_play = [d for d in chosen if d.is_identified and not d.has_reason("masked")]
    options = dict.fromkeys((device.vendor, device.type) for device in in_play)
    if len(options) > 1:
        flags = (f"--vendor {v}" + (f" --type {shlex.quote(t)}" if t else "") for v, t in options)
        raise RefusedError(f"a Ray node holds one kind of {resource}; choose: {' | '.join(flags)}")
    usable = [device for device in in_play if device.allocatable]
    amount = min(Decimal(len(usable)), exact(node.resources.allocatable[resource]))
    ray.offer(resource, amount)
    ray.notes += [
        f"{device.id} is left out: {device.reasons[0].message}"
        for device in chosen
        if not device.allocatable and not device.has_reason("masked")
    ]
    given = usable[: math.ceil(amount)]
    if not given:
        return []
    for name in selection.types_of(given[0]):
        if all(name in selection.types_of(device) for device in given):
            ray.resources[f"{TYPE_PREFIX}{name}"] = 1
    _add_variables(ray, node, given, usable, ids)
    return given


def _add_variables(
    ray: RayNode, node: Node, given: Sequence[Device], usable: Sequence[Device], ids: Ids
) -> None:
    """Make the ids that Ray hands to tasks mean the given devices."""
    probe, good = given[0].probe, {device.id for device in usable}
    good |= {device.parent for device in usable if device.parent}
    others = [d for d in node.devices if d.probe == probe and d.is_within_reach]
    # Without a variable Ray hands out indexes from 0, which is right only if they have no gaps.
    in_order = [device.index for device in given] == list(range(len(given)))
    needs_mask = not in_order or any(device.id not in good for device in others)
    vendor = all_vendors().get(probe)
    if needs_mask or (vendor and _is_misread(vendor, given, node.masks)):
        ray.env |= visibility(given, ids, node.masks, node.devices)
    if vendor is None or not vendor.visibility_variables:
        return
    for name in vendor.quirks.unset_for_ray:
        if ray.env.pop(name, None) is not None:
            ray.unset.append(name)
    present = filter(None, (all_vendors().get(d.probe) for d in node.devices if d.is_within_reach))
    rivals = (other for other in present if other.resource == vendor.resource)
    first = max(rivals, key=lambda other: other.quirks.ray_rank, default=vendor)
    if first.quirks.ray_rank > vendor.quirks.ray_rank:
        ray.notes.append(
            f"if Ray finds this host's {first.maker} GPUs, it sets "
            f"{first.visibility_variables[-1]} for each task and not "
            f"{vendor.visibility_variables[-1]}; tasks must then go by ray.get_gpu_ids()"
        )


def _is_misread(vendor: Vendor, given: Sequence[Device], masks: Sequence[str]) -> bool:
    """Whether Ray, which knows one variable and no tiles, would differ from the runtime."""
    in_force = set(masks) & set(vendor.mask_variables)
    if vendor.quirks.read_mask:
        return bool(in_force) or any(vendor.quirks.tiles(device.product) > 1 for device in given)
    return bool(in_force - set(vendor.visibility_variables[-1:]))


def render(ray: RayNode, format: Format) -> Export:
    """The text that `nodetally export ray` prints."""
    notes = list(ray.notes)
    variables = [f"{name}={shlex.quote(value)}" for name, value in ray.env.items()]
    if ray.has_foreign_type:
        notes.append(
            "Ray also adds the type of the first card that it finds by itself; "
            "select by the label ray.io/accelerator-type, or use `nodetally ray-start`"
        )
    if format is Format.JSON:
        data = {"args": ray.arguments(), "env": ray.env, "unset": ray.unset}
        return Export(json.dumps(data) + "\n", notes, True)
    if format is Format.ENV:
        lines = [*(f"export {v}\n" for v in variables), *(f"unset {name}\n" for name in ray.unset)]
        return Export("".join(lines), notes)
    notes += [f"{name} must be unset, or each task sees all that it names" for name in ray.unset]
    if format is Format.SHELL:
        if variables:
            notes.append(
                f"these arguments are right only with {' '.join(variables)} (--format env)"
            )
        return Export(shlex.join(ray.arguments()) + "\n", notes)
    if format is Format.KUBERAY and ray.labels:
        notes.append("KubeRay 1.5 and later refuse these labels; use --format kuberay-group")
    return Export(_for_kuberay(ray, labels_apart=format is Format.KUBERAY_GROUP), notes)


def _for_kuberay(ray: RayNode, labels_apart: bool) -> str:
    """A group's fields. A JSON string is a YAML string too."""
    # KubeRay pastes each parameter into a shell command.
    parameters = {flag: shlex.quote(value) for flag, value in ray.parameters().items()}
    if labels_apart:
        parameters.pop("labels", None)
    lines = ["rayStartParams:", *(f"  {flag}: {json.dumps(v)}" for flag, v in parameters.items())]
    if labels_apart and ray.labels:
        lines.append("labels:")
        lines += [f"  {json.dumps(key)}: {json.dumps(v)}" for key, v in ray.labels.items()]
    if ray.env:
        lines += ["# This belongs to the group's Ray container:", "env:"]
        lines += [f"  - {json.dumps({'name': name, 'value': v})}" for name, v in ray.env.items()]
    return "\n".join(lines) + "\n"
