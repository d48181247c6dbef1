"""AMD GPUs, from amdgpu's sysfs files and the kfd topology."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from nodetally_probes.api import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    Notify,
    Options,
    Partition,
    Probe,
)
from nodetally_probes.api.pci import Function
from nodetally_probes.linux import hwmon, pci
from nodetally_probes.linux.bus import BusProbe
from nodetally_probes.linux.native import scaled, stamped
from nodetally_probes.linux.sysfs import exists, list_names, read_int, read_text
from nodetally_probes.vendors.amd import STRIX_HALO, VENDOR, ras


class _Node(NamedTuple):
    """A schedulable GPU in the topology: a card, or one of its compute partitions."""

    folder: str
    # HIP numbers GPUs in the topology's order.
    place: int
    properties: dict[str, int]

    @property
    def files(self) -> tuple[str, ...]:
        minor = self.properties.get("drm_render_minor")
        return (f"/dev/dri/renderD{minor}",) if minor else ()


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    gpus = _Gpus(options)
    yield BusProbe(VENDOR, options, gpus.describe, gpus.read, (Finding.UNAVAILABLE, *ras.FINDINGS))


def _properties(path: str) -> dict[str, int]:
    return {
        key: int(n) for key, n in re.findall(r"^(\w+) (\d+)$", read_text(path) or "", re.MULTILINE)
    }


def _host_memory(path: str) -> dict[str, int]:
    sizes = re.findall(r"^(\w+): +(\d+) kB$", read_text(path) or "", re.MULTILINE)
    return {key: int(kibibytes) * 1024 for key, kibibytes in sizes}


class _Gpus:
    def __init__(self, options: Options) -> None:
        self._options = options
        self._topology = f"{options.root}/sys/class/kfd/kfd/topology/nodes"
        self._nodes: dict[str, list[_Node]] = {}
        self._ras: dict[str, ras.Ras] = {}
        self._has_topology = False
        self._hides_nodes = False

    def describe(self, cards: Sequence[Function]) -> dict[str, Identity]:
        names = sorted(filter(str.isdecimal, list_names(self._topology)), key=int)
        self._has_topology = bool(names)
        self._nodes = {card.address: [] for card in cards}
        # A card that leaves its driver starts its counts afresh when it comes back.
        self._ras = {
            address: self._ras.get(address) or ras.Ras(pci.folder(self._options.root, address))
            for address in self._nodes
        }
        # A CPU's node has no SIMDs. Integrated graphics take an index, though they do not count.
        found = [
            (f"{self._topology}/{n}", _properties(f"{self._topology}/{n}/properties"))
            for n in names
        ]
        # A node cannot be read if our device cgroup denies its GPU, as a Slurm job's may.
        self._hides_nodes = not all(properties for _, properties in found)
        gpus = [
            (f, p)
            for f, p in found
            if p.get("simd_count") and p.get("vendor_id") == VENDOR.pci_vendor
        ]
        for place, (folder, properties) in enumerate(gpus):
            bus, rest = divmod(properties.get("location_id", 0), 256)
            slot = f"{properties.get('domain', 0):04x}:{bus:02x}:{rest >> 3:02x}"
            # A partition's number is put where the function's would be.
            for address in (f"{slot}.{rest & 7}", f"{slot}.0"):
                if address in self._nodes:
                    self._nodes[address].append(_Node(folder, place, properties))
                    break
        return {
            card.address: self._identity(card.address, place) for place, card in enumerate(cards)
        }

    def _identity(self, address: str, place: int) -> Identity:
        root, nodes = self._options.root, self._nodes[address]
        unique = nodes[0].properties.get("unique_id") if nodes else None
        whole = nodes[0].place if len(nodes) == 1 else None
        folder = pci.folder(root, address)
        return Identity(
            uuid=f"GPU-{unique:016x}" if unique else None,
            product=read_text(f"{folder}/product_name") or None,
            index=whole if self._has_topology else place,
            device_files=(nodes[0].files if nodes else ()) or pci.render_nodes(root, address),
            serial=stamped(read_text(f"{folder}/serial_number")),
            part_number=stamped(read_text(f"{folder}/product_number")),
            firmware_version=stamped(read_text(f"{folder}/vbios_version")),
        )

    def read(self, card: Function, identity: Identity) -> DeviceReport:
        folder, nodes = pci.folder(self._options.root, card.address), self._nodes[card.address]
        errors, conditions, unchecked = self._ras[card.address].read()
        readings: dict[str, Any] = {**self._memory(card, folder), **errors}
        if self._options.sensors:
            readings |= self._sensors(folder)
        if not nodes and (self._hides_nodes or not self._has_topology):
            unchecked.append(Finding.UNAVAILABLE)
        if self._hides_nodes and not nodes:
            conditions.append(Condition(Finding.ACCESS_DENIED, "kfd hides its compute node"))
        elif self._has_topology and not nodes:
            conditions.append(Condition(Finding.UNAVAILABLE, "kfd shows no compute node for it"))
        mode = read_text(f"{folder}/current_compute_partition")
        split = len(nodes) > 1 or (bool(nodes) and mode in ("DPX", "TPX", "QPX", "CPX"))
        parts = tuple(_partition(n, node, mode) for n, node in enumerate(nodes)) if split else None
        return DeviceReport(
            identity, readings, tuple(conditions), tuple(unchecked), partitions=parts
        )

    def _memory(self, card: Function, folder: str) -> dict[str, int | None]:
        pool, total = "vram", read_int(f"{folder}/mem_info_vram_total")
        host: dict[str, int] = {}
        if card.device == STRIX_HALO:
            # The driver gives jobs the larger of the firmware's carve-out and the GTT, never both.
            gtt = read_int(f"{folder}/mem_info_gtt_total")
            if total is None or gtt is None:
                return {}
            if gtt > total:
                # The GTT is only a limit on the host's memory, which other programs use too.
                host = _host_memory(f"{self._options.root}/proc/meminfo")
                pool, total = "gtt", min(gtt, host.get("MemTotal", gtt))
        if not total:
            return {}
        used = read_int(f"{folder}/mem_info_{pool}_used")
        free = None if used is None else min(total - used, host.get("MemAvailable", total))
        return {"memory_total_bytes": total, "memory_used_bytes": used, "memory_free_bytes": free}

    def _sensors(self, folder: str) -> dict[str, float | None]:
        readings = hwmon.read(folder)
        readings["utilization_ratio"] = scaled(read_int(f"{folder}/gpu_busy_percent"), over=100)
        readings["memory_utilization_ratio"] = scaled(
            read_int(f"{folder}/mem_busy_percent"), over=100
        )
        # During a reset the files are all there, and all refuse. Some guests have no hwmon.
        silent = (
            readings["utilization_ratio"] is None and readings.get("temperature_celsius", 0) is None
        )
        if silent and exists(f"{folder}/gpu_busy_percent"):
            raise DeviceError(
                Finding.READ_FAILED, "its sensors refuse to be read, as during a reset"
            )
        return readings


def _partition(number: int, node: _Node, mode: str | None) -> DeviceReport:
    memory = _properties(f"{node.folder}/mem_banks/0/properties").get("size_in_bytes")
    profile = mode or f"{node.properties.get('num_xcc', 1)}XCD"
    identity = Identity(
        index=node.place,
        device_files=node.files,
        partition=Partition("xcp", number, profile=profile),
    )
    return DeviceReport(identity, {"memory_total_bytes": memory})
