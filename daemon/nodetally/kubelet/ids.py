"""The ids by which device plugins and DRA drivers name a device to the kubelet."""

import os
import re

from nodetally.api import Device

# A share of a device, as NVIDIA's plugin, GKE's and our DRA driver name it.
_SHARE = re.compile(r"(::|/vgpu|-[0-9]+of)[0-9]+$")


def canonical(id: str) -> str:
    """An id as `ids_of` spells it. A share of a device stands for the device."""
    return _SHARE.sub("", id).lower()


def ids_of(device: Device) -> set[str]:
    """NVIDIA's plugin goes by UUID, AMD's by PCI address, and GKE's by device file."""
    ids, part = [device.uuid], device.partition
    file = os.path.basename(device.device_files[0]) if device.device_files else None
    if part is None:
        ids += [device.pci_address, file]
    elif part.kind == "mig" and file:
        ids.append(f"{file}/gi{part.number}")
    return {id.lower() for id in ids if id}
