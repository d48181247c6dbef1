"""The node's GPUs, under the names by which Kubernetes knows them."""

import re
from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from nodetally.api import Device, Node, ProbeState, Verdict
from nodetally.text import as_label
from nodetally.verdicts import is_suspect
from nodetally_probes.api.quirks import Containers
from nodetally_probes.vendors import quirks_of

DRIVER = "gpu.nodetally.io"
# A name may have 63 characters, and a shard's ends in up to 13 of its own.
_LONGEST_NAME = 50


class OfferedGpu(NamedTuple):
    """A card or a partition, which a pod could be given."""

    # The device's UUID, or the nearest thing that it has; then its card's.
    uuid: str
    card: str
    device: Device
    containers: Containers

    @property
    def name(self) -> str:
        """A DNS label that follows the card to any slot, and changes when it is split anew."""
        return as_label(re.sub(r"[^a-z0-9]+", "-", self.uuid.lower()), _LONGEST_NAME)

    @property
    def is_shareable(self) -> bool:
        """Whether two pods could use it at once."""
        return not self.device.has_reason("exclusive_process", "exclusive_in_use")


# By name.
Gpus = Mapping[str, OfferedGpu]


def gpus_of(node: Node) -> dict[str, OfferedGpu]:
    """Those of the vendors that the driver serves, whether or not they can take work."""
    uuids = _uuids(node)
    gpus = (
        OfferedGpu(uuids[d.id], uuids[_card_id(d)], d, containers)
        for d in node.devices
        if (containers := quirks_of(d.probe).containers)
        and not d.has_reason("partitioned", "no_partitions")
    )
    return {gpu.name: gpu for gpu in gpus}


def is_listing(node: Node) -> bool:
    """Whether the node may have GPUs that it does not show yet."""
    starting = (probe for probe in node.probes if probe.state is ProbeState.STARTING)
    return any(quirks_of(probe.name).containers for probe in starting)


def last_known(known: Gpus, node: Node | None) -> Gpus:
    """The node's GPUs, with each that cannot be told as it is in `known`."""
    if node is None:
        return known
    now = gpus_of(node)
    for name, gpu in now.items():
        # A suspect stays one, so that a pod which was given it waits for the outcome.
        if gpu.device.verdict is Verdict.UNKNOWN and not is_suspect(gpu.device):
            now[name] = known.get(name, gpu)
    return {**known, **now} if is_listing(node) else now


def shard_name(name: str, shard: int, shards: int) -> str:
    """It holds the number of shards, so that a claim's share cannot change under it."""
    return name if shards == 1 else f"{name}-{shard}of{shards}"


def gpu_named(gpus: Gpus, shard: str, shards: int) -> OfferedGpu | None:
    """The reverse of `shard_name`."""
    if shards == 1:
        return gpus.get(shard)
    found = re.fullmatch(rf"(.+)-[0-9]+of{shards}", shard)
    return gpus.get(found[1]) if found else None


def _card_id(device: Device) -> str:
    return device.parent if device.partition and device.parent else device.id


def _uuids(node: Node) -> dict[str, str]:
    """By id. No two are equal, or a share could be matched across two devices."""
    found: dict[str, str] = {}
    cards = [device for device in node.devices if not device.partition]
    own = {d.id: d.uuid or f"{d.vendor}-{d.serial or d.id}" for d in cards}
    uses = Counter(own.values())
    for id, uuid in own.items():
        found[id] = uuid if uses[uuid] == 1 else f"{uuid}-{id}"
    uses = Counter(device.uuid or "" for device in node.devices)
    for device in node.devices:
        if part := device.partition:
            card = found.setdefault(_card_id(device), _card_id(device))
            derived = "-".join(filter(None, (card, part.name, part.profile)))
            found[device.id] = device.uuid if device.uuid and uses[device.uuid] == 1 else derived
    return found
