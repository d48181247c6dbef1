"""Which device each of Slurm's GPU numbers stands for.

A number is a place in Slurm's own list of GPUs. That list is in the order of the device files, or
in bus order if Slurm asks a vendor's library.
"""

import os
import re
from collections.abc import Mapping
from typing import NamedTuple

from nodetally.api import Device, Node
from nodetally.schedulers.slurm.conf import expand, gres_lines
from nodetally_probes.linux.sysfs import numeric_order

# `nvidia` finds the GPUs in procfs, and so learns no order from a library.
_IN_FILE_ORDER = ("off", "nvidia")


class Gres(NamedTuple):
    """Slurm's GPUs on this node."""

    # The GPUs by Slurm's number; None for a GPU that we cannot identify.
    row: list[Device | None]
    # GPUs that Slurm may list too, under a number that we do not know. For example, a card that was
    # dead from the start has no device file to identify it by.
    nameless: list[Device]

    def of_job(self, environ: Mapping[str, str]) -> list[Device]:
        """The devices that a job was given. `environ` is its prolog's or its epilog's."""
        numbers = job_numbers(environ)
        visible = environ.get("CUDA_VISIBLE_DEVICES", "").split(",")
        if len(by_uuid := [gpu for gpu in self.devices if gpu.uuid in visible]) == len(numbers):
            return by_uuid
        chosen = [self.row[number] if number < len(self.row) else None for number in numbers]
        return [
            *filter(None, chosen),
            *(g for g in self.nameless if None in chosen and not g.device_files),
        ]

    @property
    def devices(self) -> list[Device]:
        """Every GPU that Slurm could give to a job."""
        return [*filter(None, self.row), *self.nameless]


def job_numbers(environ: Mapping[str, str]) -> list[int]:
    """Slurm's numbers for a job's GPUs."""
    return [int(word) for word in re.findall(r"[0-9]+", environ.get("SLURM_JOB_GPUS", ""))]


def read_gres(node: Node, name: str, environ: Mapping[str, str]) -> Gres:
    """`name` is Slurm's name for the node, and `environ` is the hook's environment."""
    gpus = [d for d in node.devices if d.resource == "GPU" and not d.has_reason("partitioned")]
    lines = gres_lines(name, environ)
    # The node's own AutoDetect outranks the AutoDetect for all nodes, wherever its line stands.
    detecting = sorted((x for x in lines if "autodetect" in x), key=lambda line: "nodename" in line)
    detector = detecting[-1]["autodetect"].lower() if detecting else "off"
    entries = [
        ([os.path.basename(file) for file in files], line.get("links", "").split(","))
        for line in lines
        if line.get("name", "").lower() == "gpu"
        for files in _files_of_each(line)
    ]
    if is_guessed := not entries:
        # Slurm detects an excluded card too, unless it is of another model, such as one for a
        # display. With no gres.conf in sight, assume the one that `nodetally export slurm` writes.
        products = {None, *(gpu.product for gpu in gpus if gpu.in_capacity)}
        alike = [g for g in gpus if g.is_within_reach and g.product in products]
        gpus = [gpu for gpu in gpus if gpu.in_capacity or (detector != "off" and gpu in alike)]
        entries = [(_names(gpu), []) for gpu in gpus if gpu.device_files]
    entries.sort(key=lambda entry: numeric_order(" ".join(entry[0])))
    # In a line's links, -1 marks the GPU's own place.
    if all("-1" in links for _, links in entries):
        entries.sort(key=lambda entry: entry[1].index("-1"))
    row = [_owner(gpus, names) for names, _ in entries]
    nameless = [
        g for g in gpus if not g.device_files and (g.in_capacity or g.has_reason("excluded"))
    ]
    if not is_guessed and None not in row:
        nameless = []
    elif row.count(None) == len(nameless) == 1:
        row, nameless = [gpu or nameless[0] for gpu in row], []
    if None in row:
        # gres.conf may name a GPU by another file than ours, such as a link to it.
        nameless += [g for g in gpus if g.in_capacity and g.device_files and g not in row]
    if detector not in _IN_FILE_ORDER:
        # A GPU that we do not know could be anywhere on the bus.
        if None in row:
            return Gres([], [gpu for gpu in gpus if gpu in row or gpu in nameless])
        row.sort(key=lambda gpu: gpu.id if gpu else "")
    return Gres(row, nameless)


def _files_of_each(line: Mapping[str, str]) -> list[list[str]]:
    if "multiplefiles" in line:
        return [expand(line["multiplefiles"])]
    return [[file] for file in expand(line.get("file", ""))]


def _names(gpu: Device) -> list[str]:
    return list(map(os.path.basename, gpu.device_files))


def _owner(gpus: list[Device], names: list[str]) -> Device | None:
    """The GPU that has these files. A present card wins over a missing card that once had them."""
    owners = (g for g in gpus if g.device_files and set(_names(g)) <= set(names))
    return min(
        owners, key=lambda gpu: (gpu.has_reason("missing"), not gpu.in_capacity), default=None
    )
