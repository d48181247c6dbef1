"""What the node's ResourceSlice should hold. Nothing here needs a feature gate.

A share is several devices of the slice, called shards, and a faulty GPU is left out. Consumable
capacity and device taints are not used, because the API server silently drops them while their
gates are off. All devices are in one slice, because a slice for each GPU can crash the scheduler of
Kubernetes 1.34.
"""

import math
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from decimal import Decimal
from typing import Any

from nodetally.api import Node, Verdict
from nodetally.api.quantity import exact, plain
from nodetally.schedulers.kubernetes.dra.gpus import (
    DRIVER,
    OfferedGpu,
    gpus_of,
    is_listing,
    shard_name,
)
from nodetally.schedulers.kubernetes.patches import Json

MOST_DEVICES = 128
_RESOURCE = "GPU"
_LONGEST_VALUE = 64
_LONGEST_NODE_NAME = 200


def attribute(entry: Json, name: str) -> Any:
    """The value of an attribute of a slice's device, whatever its type."""
    return next(iter(entry.get("attributes", {}).get(name, {}).values()), None)


def usable(node: Node | None, published: Sequence[Json], shards: int) -> list[Json]:
    """The shards that can take work. An `unknown` GPU's shards stay as they were `published`."""
    published = [entry for entry in published if attribute(entry, "shards") == shards]
    if node is None:
        return published
    gpus = gpus_of(node).values()
    out = {gpu.device.id for gpu in gpus if gpu.device.verdict.is_out}
    unknown = {gpu.device.id for gpu in gpus if gpu.device.verdict is not Verdict.FINE} - out
    if is_listing(node):
        # The limits are not known yet either, so nothing is added.
        return [entry for entry in published if attribute(entry, "id") not in out]
    entries = {entry["name"]: entry for entry in published if attribute(entry, "id") in unknown}
    for gpu in gpus:
        if gpu.device.verdict is Verdict.FINE:
            own = (_entry(gpu, shard, shards) for shard in range(min(shards, MOST_DEVICES)))
            entries |= {entry["name"]: entry for entry in own}
    return list(entries.values())


def within_limits(
    entries: Sequence[Json],
    node: Node | None,
    shards: int,
    published: Collection[str],
    held: Collection[str] = (),
) -> list[Json]:
    """As many shards as limits and reservations leave, in a steady order.

    GPUs that claims hold are chosen first, and then GPUs that are already published. If a repaired
    GPU took the place of its stand-in, both could be at work, which is over the limit.
    """

    def per_gpu(names: Collection[str]) -> Counter[str]:
        return Counter(attribute(entry, "uuid") for entry in entries if entry["name"] in names)

    at_work, on_offer, most = per_gpu(held), per_gpu(published), len(entries)
    if node and not is_listing(node):
        count = len({attribute(entry, "uuid") for entry in entries})
        left = (count - exact(node.reserved.get(_RESOURCE, 0))) * shards
        if any(gpu.device.verdict is Verdict.UNKNOWN for gpu in gpus_of(node).values()):
            # The reserved GPU may be the `unknown` one, and must not be subtracted twice.
            left = max(left, Decimal(on_offer.total()))
        most = max(int(min(left, _ceiling(node) * shards)), 0)

    def rank(entry: Json) -> tuple[int, int, tuple[str, int]]:
        uuid = attribute(entry, "uuid")
        return -bool(at_work[uuid]), -on_offer[uuid], _place(entry)

    return sorted(sorted(entries, key=rank)[: min(most, MOST_DEVICES)], key=_place)


def overflow(node: Node, shards: int) -> str | None:
    """Why one slice cannot hold the node. Faulty GPUs count, so that a repair never overflows."""
    amount = _amount(node)
    if (needed := int(amount * shards)) <= MOST_DEVICES:
        return None
    fits = math.ceil((MOST_DEVICES + 1) / amount) - 1
    advice = f"at most --shards {fits} fits" if fits else f"set [limits] GPU = {MOST_DEVICES}"
    return (
        f"--shards {shards} makes {needed} devices of {plain(amount)} GPUs, "
        f"and a ResourceSlice holds {MOST_DEVICES}: {advice}"
    )


def rounding(node: Node, shards: int) -> str | None:
    """What a limit loses because it is no whole number of shards."""
    amount = _amount(node)
    if not amount * shards % 1:
        return None
    return (
        f"{plain(amount)} GPU is rounded down to {int(amount * shards)} devices of 1/{shards} GPU; "
        "choose --shards so that it divides evenly"
    )


def resource_slice(owner: Json, devices: Sequence[Json], generation: int) -> Json:
    """The whole object. It is deleted with its `owner`, the Node."""
    name, uid = owner["metadata"]["name"], owner["metadata"]["uid"]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceSlice",
        "metadata": {
            "name": slice_name(name),
            "ownerReferences": [{"apiVersion": "v1", "kind": "Node", "name": name, "uid": uid}],
        },
        "spec": {
            "driver": DRIVER,
            "nodeName": name,
            "pool": {"name": name, "generation": generation, "resourceSliceCount": 1},
            "devices": list(devices),
        },
    }


def slice_name(node_name: str) -> str:
    """The slice's name. It depends only on the node's, so that a node never has two slices."""
    if len(node_name) > _LONGEST_NODE_NAME:
        start = node_name[:_LONGEST_NODE_NAME].rstrip(".-")
        node_name = f"{start}.{zlib.crc32(node_name.encode()):08x}"
    return f"{node_name}.{DRIVER}"


def _ceiling(node: Node) -> Decimal:
    return exact(node.ceilings.get(_RESOURCE, 0))


def _amount(node: Node) -> Decimal:
    count = sum(gpu.device.in_capacity for gpu in gpus_of(node).values())
    return min(Decimal(count), _ceiling(node))


def _place(entry: Json) -> tuple[str, int]:
    return attribute(entry, "id"), attribute(entry, "shard")


def _entry(gpu: OfferedGpu, shard: int, shards: int) -> Json:
    """Every device has every attribute: a selector that meets a missing one fails its whole pod."""
    device = gpu.device
    texts = {
        "uuid": gpu.uuid,
        "vendor": device.vendor,
        "type": device.type,
        "product": device.product,
        "id": device.id,
        "card": gpu.card,
        "pciAddress": device.pci_address,
    }
    numa_node = -1 if device.numa_node is None else device.numa_node
    numbers = {"numaNode": numa_node, "shard": shard, "shards": shards}
    return {
        "name": shard_name(gpu.name, shard, shards),
        "attributes": {
            **{name: {"string": _short(text or "")} for name, text in texts.items()},
            **{name: {"int": number} for name, number in numbers.items()},
            "partition": {"bool": device.partition is not None},
            "shareable": {"bool": gpu.is_shareable},
        },
        "capacity": {"memory": {"value": _quantity(device.memory_bytes or 0)}},
    }


def _short(text: str) -> str:
    """Shorten a value, since one that is too long fails the slice. A checksum keeps it unique."""
    data = text.encode(errors="replace")
    if len(data) <= _LONGEST_VALUE:
        return data.decode()
    return f"{data[: _LONGEST_VALUE - 9].decode(errors='ignore')}-{zlib.crc32(data):08x}"


def _quantity(size: int) -> str:
    """A size as the API server spells it, so that what is read back equals what was written."""
    for shift, unit in ((40, "Ti"), (30, "Gi"), (20, "Mi")):
        if size >> shift and not (size >> 10) % (1 << shift - 10):
            return f"{size >> shift}{unit}"
    return f"{size >> 10}Ki" if size >> 10 else "0"
