"""Google TPUs, from PCI ids. The metadata server is never asked."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Model,
    Notify,
    Options,
    Probe,
    Vendor,
)
from nodetally_probes.api.pci import Function
from nodetally_probes.api.quirks import Quirks
from nodetally_probes.linux import pci
from nodetally_probes.linux.bus import BusProbe, numbered_nodes
from nodetally_probes.linux.sysfs import link_name, read_int, read_text

_GIB = 2**30
_SLICE_LABELS = {
    "ray.io/tpu-slice-name": "TPU_NAME",
    "ray.io/tpu-worker-id": "TPU_WORKER_ID",
    "ray.io/tpu-topology": "TPU_TOPOLOGY",
}


def _type(product: str) -> str | None:
    """`TPU v4` is `TPU-V4`; v5e goes by its name in Google's API."""
    return product.replace("v5e", "v5litepod").upper().replace(" ", "-")


VENDOR = Vendor(
    name="google",
    resource="TPU",
    pci_vendor=0x1AE0,
    models={
        # v2 and v3 share a device id, and sources differ on whether their memory is per core.
        0x0027: Model(None),
        (0x0027, 0x004E): Model("TPU v2"),
        (0x0027, 0x004F): Model("TPU v3"),
        0x0056: Model("TPU v4lite"),
        0x005E: Model("TPU v4", 32 * _GIB),
        0x0062: Model("TPU v5p", 95 * _GIB),
        0x0063: Model("TPU v5e", 16 * _GIB),
        0x006E: Model("TPU v6e", 32 * _GIB),
        0x006F: Model("TPU v6e", 32 * _GIB),
        0x0075: Model("TPU v7x", 192 * _GIB),
        0x0076: Model("TPU v7x", 192 * _GIB),
    },
    device_nodes=("accel[0-9]*", "vfio/*"),
    type_of=_type,
    visibility_variables=("TPU_VISIBLE_CHIPS",),
    probe=f"{__name__}:opened",
    quirks=Quirks(
        # Without these, libtpu expects the whole host's chips, and the other hosts of its slice.
        subset_variables={
            chips: {"TPU_CHIPS_PER_HOST_BOUNDS": bounds, "TPU_HOST_BOUNDS": "1,1,1"}
            for chips, bounds in {1: "1,1,1", 2: "1,2,1", 4: "2,2,1"}.items()
        },
        probe_variables=("TPU_ACCELERATOR_TYPE", *_SLICE_LABELS.values()),
        ray_misdetects=True,
        works_on_vfio=True,
        # A v7x chip shows two functions.
        one_card_per_slot=True,
        found_without_bus=True,
    ),
)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    yield _Tpus(options)


class _Tpus:
    def __init__(self, options: Options) -> None:
        self._root = options.root
        self._bus = BusProbe(
            VENDOR, options, self._describe, self._read_chip, counts_from_zero=True
        )
        self._sandboxed: dict[str, Identity] = {}
        # GKE writes `tpu7x-16` where older generations have `v4-16`.
        self._declared = os.environ.get("TPU_ACCELERATOR_TYPE", "").strip().lower()
        self._pod = re.fullmatch(r"(?:v|tpu)(\d+[a-z]*)-(\d+)", self._declared)

    def listing(self) -> Listing:
        self._sandboxed = {} if pci.addresses(self._root) else self._sandbox_nodes()
        listing = Listing(tuple(self._sandboxed)) if self._sandboxed else self._bus.listing()
        return self._with_slice(listing) if listing.slots else listing

    def _with_slice(self, listing: Listing) -> Listing:
        labels = {
            label: value
            for label, variable in _SLICE_LABELS.items()
            if (value := os.environ.get(variable, "").strip())
        }
        resources = []
        if self._pod:
            pod_type = labels["ray.io/tpu-pod-type"] = f"v{self._pod[1]}-{self._pod[2]}"
            name, worker = labels.get("ray.io/tpu-slice-name"), labels.get("ray.io/tpu-worker-id")
            if name and worker:
                resources = [name, f"TPU-{pod_type}-head"] if worker == "0" else [name]
        return replace(listing, labels=labels, resources=tuple(resources))

    def _sandbox_nodes(self) -> dict[str, Identity]:
        """With no bus, the `/dev/accelN` files count only if TPU_ACCELERATOR_TYPE is set."""
        nodes = numbered_nodes(self._root, ["accel[0-9]*"]) if self._declared else {}
        owners = (None, VENDOR.pci_vendor)
        files = [
            file
            for number, file in nodes.items()
            if read_int(f"{self._root}/sys/class/accel/accel{number}/device/vendor", 16) in owners
        ]
        product = f"TPU v{self._pod[1]}" if self._pod else None
        return {
            f: Identity(product=product, index=n, device_files=(f,)) for n, f in enumerate(files)
        }

    def identify(self, slot: str) -> Identity:
        return self._sandboxed.get(slot) or self._bus.identify(slot)

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        if slot in self._sandboxed:
            return DeviceReport(identity)
        return self._bus.read(slot, identity)

    def _describe(self, chips: Sequence[Function]) -> dict[str, Identity]:
        numbers = pci.class_numbers(self._root, "accel", "accel")
        identities = {}
        for place, chip in enumerate(chips):
            number = numbers.get(chip.address)
            files = () if number is None else (f"/dev/accel{number}",)
            group = link_name(f"{pci.folder(self._root, chip.address)}/iommu_group")
            if group and chip.driver == "vfio-pci":
                files = (f"/dev/vfio/{group}",)
            identities[chip.address] = Identity(index=place, minor=number, device_files=files)
        return identities

    def _read_chip(self, chip: Function, identity: Identity) -> DeviceReport:
        # Only the driver of v4 and older has a status.
        status = read_text(f"{self._root}/sys/class/accel/accel{identity.minor}/status")
        if not status:
            unread = () if chip.driver == "vfio-pci" else (Finding.UNAVAILABLE,)
            return DeviceReport(identity, {}, (Condition(Finding.BUS_ONLY),), unread)
        dead = (Condition(Finding.UNAVAILABLE, f"its status is {status}"),)
        return DeviceReport(identity, conditions=() if status == "ALIVE" else dead)
