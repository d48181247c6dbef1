"""Google TPUs, from PCI ids. The metadata server is never asked."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from nodetally_probes import pci
from nodetally_probes.probe import Notify, Options, Probe
from nodetally_probes.report import Condition, DeviceReport, Finding, Identity, Listing
from nodetally_probes.sysfs import link_name, list_names, read_int, read_text
from nodetally_probes.vendors import VENDORS

_VENDOR = VENDORS["google"]
_SLICE_LABELS = {
    "ray.io/tpu-slice-name": "TPU_NAME",
    "ray.io/tpu-worker-id": "TPU_WORKER_ID",
    "ray.io/tpu-topology": "TPU_TOPOLOGY",
}


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    yield _Tpus(options.root)


class _Tpus:
    def __init__(self, root: Path) -> None:
        self._root = root
        self._chips: dict[str, pci.Function | None] = {}
        # GKE writes `tpu7x-16` where older generations have `v4-16`.
        declared = os.environ.get("TPU_ACCELERATOR_TYPE", "").strip().lower()
        self._declared = bool(declared)
        match = re.fullmatch(r"(?:v|tpu)(\d+[a-z]*)-(\d+)", declared)
        self._generation = f"v{match[1]}" if match else None
        self._pod_type = f"{self._generation}-{match[2]}" if match else None

    def listing(self) -> Listing:
        if functions := pci.functions(self._root):
            self._chips = {chip.address: chip for chip in _VENDOR.cards(functions)}
        else:
            self._chips = dict.fromkeys(self._sandbox_nodes())
        if not self._chips:
            return Listing(())
        labels = {
            label: value
            for label, variable in _SLICE_LABELS.items()
            if (value := os.environ.get(variable, "").strip())
        }
        resources = []
        if self._pod_type:
            labels["ray.io/tpu-pod-type"] = self._pod_type
            name, worker = labels.get("ray.io/tpu-slice-name"), labels.get("ray.io/tpu-worker-id")
            if name and worker:
                resources = [name, f"TPU-{self._pod_type}-head"] if worker == "0" else [name]
        return Listing(tuple(self._chips), labels=labels, resources=tuple(resources))

    def _sandbox_nodes(self) -> list[str]:
        """With no bus to check them against, `/dev/accelN` count only on the variable's word."""
        if not self._declared:
            return []
        names = [
            name
            for name in list_names(self._root / "dev")
            if re.fullmatch(r"accel\d+", name)
            and not (self._root / "dev" / name).is_dir()
            and read_int(self._root / "sys/class/accel" / name / "device/vendor", 16)
            in (None, _VENDOR.pci_vendor)
        ]
        return sorted(names, key=lambda name: int(name.removeprefix("accel")))

    def identify(self, slot: str) -> Identity:
        index = list(self._chips).index(slot)
        if (chip := self._chips[slot]) is None:
            product = f"TPU {self._generation}" if self._generation else None
            return Identity(product=product, index=index, device_files=(f"/dev/{slot}",))
        model = _VENDOR.model(chip)
        return Identity(
            pci_address=slot,
            product=model.product if model else None,
            index=index,
            device_files=self._device_files(chip),
        )

    def _device_files(self, chip: pci.Function) -> tuple[str, ...]:
        if chip.driver == "vfio-pci":
            group = link_name(f"{pci.folder(self._root, chip.address)}/iommu_group")
            return (f"/dev/vfio/{group}",) if group else ()
        return tuple(
            f"/dev/{name}"
            for name in list_names(self._root / "sys/class/accel")
            if link_name(self._root / "sys/class/accel" / name / "device") == chip.address
        )

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        conditions = []
        if (chip := self._chips[slot]) and chip.driver is None:
            conditions.append(Condition(Finding.DRIVER_NOT_BOUND))
        for file in identity.device_files:
            # Only the driver of v4 and older has a status.
            status = read_text(self._root / "sys/class/accel" / Path(file).name / "status")
            if status not in (None, "ALIVE"):
                conditions.append(Condition(Finding.UNAVAILABLE, f"its status is {status}"))
        return DeviceReport(identity, conditions=tuple(conditions))
