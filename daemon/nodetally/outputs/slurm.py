"""gres.conf lines, and the node's `Gres=` and `Features=`.

The export lists broken GPUs too. If a node reports fewer GPUs than before, Slurm aborts the jobs on
it, so a fault must drain the node instead.
"""

import json
import math
import re
from collections import Counter
from decimal import Decimal
from enum import StrEnum

from nodetally.api import CannotTellError, Device, Node, RefusedError
from nodetally.api.quantity import exact, plain
from nodetally.outputs import selection
from nodetally.outputs.export import Export
from nodetally.text import as_label
from nodetally_probes.linux.sysfs import numeric_order
from nodetally_probes.vendors import quirks_of

MAX_SHARDS = 1000


class Format(StrEnum):
    """`conf` is a gres.conf, with the words for slurm.conf in a comment."""

    CONF = "conf"
    JSON = "json"


def render(
    node: Node,
    format: Format,
    vendor: str | None = None,
    shards: int = 0,
    node_name: str | None = None,
) -> Export:
    """`shards` is per whole GPU; 0 means none, unless the node offers a fraction.

    With `node_name`, the lines apply to that node alone, as a shared gres.conf needs.
    """
    if node_name is not None and not re.fullmatch(r"[\w.,\[\]-]+", node_name, re.ASCII):
        raise RefusedError(f"{node_name!r} is not a name that Slurm could have for a node")
    devices = selection.for_export(node, vendor)
    notes = [
        f"{d.id} is left out: it has no partition" for d in devices if d.has_reason("no_partitions")
    ]
    notes += selection.notes_on(node)
    devices = [device for device in devices if not device.has_reason("no_partitions")]
    for device in devices:
        if not device.is_identified or (device.resource == "GPU" and not device.device_files):
            raise CannotTellError(f"the type or the device file of {device.id} is unknown")
    lines: list[str] = []
    counts: Counter[str] = Counter()
    features: dict[str, None] = {}
    for resource in dict.fromkeys(device.resource or "" for device in devices):
        # Slurm numbers GPUs by the order of their files.
        own = sorted((d for d in devices if d.resource == resource), key=_file_order)
        amount = min(Decimal(len(own)), exact(node.ceilings[resource]))
        own = own[: math.ceil(amount)]
        # slurmd dies if two lines of one name differ in their flags.
        flags = ",".join(sorted({quirks_of(device.probe).slurm_flags for device in own} - {""}))
        # Lines without a file are alike, and become one with their count.
        for line, count in Counter(_line(device, flags) for device in own).items():
            lines.append(line if "File" in line else f"{line} Count={count}")
        for device in own:
            counts[":".join(filter(None, (resource.lower(), _type(device))))] += 1
            features |= dict.fromkeys([device.vendor, *map(_word, selection.types_of(device))])
        if resource == "GPU" and (shards or amount % 1):
            lines += _shards(own, amount, shards, counts, notes)
        elif amount % 1:
            notes.append(
                f"Slurm cannot share a {resource}: {plain(amount)} is exported as {len(own)}"
            )
        if tiled := [d for d in own if quirks_of(d.probe).tiles(d.product) > 1]:
            needed = " ".join(map("=".join, quirks_of(tiled[0].probe).index_order.items()))
            notes.append(
                f"Slurm numbers cards and the runtime numbers tiles, so jobs need {needed}"
            )
        if len({device.vendor for device in own}) > 1:
            notes.append(
                "Slurm numbers all vendors' GPUs in one row, which no runtime does; see --vendor"
            )
    lines = [f"NodeName={node_name} {line}" for line in lines] if node_name else lines
    if node.resources.simulated:
        features["simulated"] = None
    words = {
        "Gres": ",".join(f"{k}:{n}" for k, n in counts.items()),
        "Features": ",".join(features),
    }
    types = ",".join(dict.fromkeys(name.partition(":")[0] for name in counts))
    if format is Format.JSON:
        data = {"gres_conf": lines, "gres_types": types, **{k.lower(): v for k, v in words.items()}}
        return Export(json.dumps(data, indent=2) + "\n", notes, is_json=True)
    name = node_name or as_label(node.resources.node.partition(".")[0])
    header = [f"# GresTypes={types}"] if types else []
    header.append(" ".join([f"# NodeName={name}", *(f"{k}={v}" for k, v in words.items() if v)]))
    return Export("\n".join(["# For slurm.conf:", *header, *lines]) + "\n", notes)


def _word(text: str) -> str:
    return as_label(text).lower()


def _type(device: Device) -> str:
    return _word(device.type or "")


def _file_order(device: Device) -> list[str | int]:
    return numeric_order(" ".join(device.device_files))


def _line(device: Device, flags: str) -> str:
    files = device.device_files
    words = {
        "Name": (device.resource or "").lower(),
        "Type": _type(device),
        "MultipleFiles" if len(files) > 1 else "File": ",".join(files),
        "Flags": flags,
    }
    return " ".join(f"{key}={value}" for key, value in words.items() if value)


def _shards(
    gpus: list[Device], amount: Decimal, each: int, counts: Counter[str], notes: list[str]
) -> list[str]:
    if any(len(gpu.device_files) > 1 for gpu in gpus):
        # Slurm 22.05 accepts such a file, and then runs no job on most of the node's GPUs.
        raise RefusedError("Slurm cannot shard a node that has MIG instances; offer whole ones")
    each = each or next((n for n in (10, 100) if not amount * n % 1), MAX_SHARDS)
    total = max(int(amount * each), 1)
    if amount % 1:
        rounded = "" if total == amount * each else " (rounded)"
        notes.append(
            f"{plain(amount)} GPU is exported as {total} shards{rounded} of 1/{each} GPU each, "
            "which hold back only the jobs that ask for shards"
        )
    lines = []
    for number, gpu in enumerate(gpus):
        if (count := min(each, total - number * each)) > 0:
            counts[":".join(filter(None, ("shard", _type(gpu))))] += count
            typed = f" Type={_type(gpu)}" if gpu.type else ""
            lines.append(f"Name=shard{typed} Count={count} File={gpu.device_files[0]}")
    return lines
