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
# A name may have 63 characters, and a shard's name adds up to 13 to its GPU's name.
_LONGEST_NAME = 50


class OfferedGpu(NamedTuple):
    """A card or a partition, which a pod could be given."""

    # The device's UUID, or a stand-in if it has none; and the same for its card.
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
        """Whether two pods could use the GPU at once."""
        return not self.device.has_reason("exclusive_process", "exclusive_in_use")


# By name.
Gpus = Mapping[str, OfferedGpu]


def gpus_of(node: Node) -> dict[str, OfferedGpu]:
    """The GPUs of the vendors that this driver serves, whether or not they can take work."""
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
    """The node's GPUs. A GPU whose verdict is `unknown` keeps its entry from `known`."""
    if node is None:
        return known
    now = gpus_of(node)
    for name, gpu in now.items():
        # A suspect stays `unknown`, so that a pod which was given it waits for the trial's outcome.
        if gpu.device.verdict is Verdict.UNKNOWN and not is_suspect(gpu.device):
            now[name] = known.get(name, gpu)
    return {**known, **now} if is_listing(node) else now


def shard_name(name: str, shard: int, shards: int) -> str:
    """A shard's name. It includes the number of shards, so that a claim's share cannot change."""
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
    """Each device's UUID by its id, made unique so that no share is matched across two devices."""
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
