"""`CUDA_VISIBLE_DEVICES` and its kin, read as the runtimes read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nodetally.merge.devices import withhold
from nodetally.model import Device
from nodetally_probes.vendor import Vendor
from nodetally_probes.vendors import VENDORS


def apply_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> tuple[Device, ...]:
    """Withhold the devices that a variable hides. Each vendor reads its variable for itself."""
    hidden: dict[str, str] = {}
    for probe in {device.probe for device in devices} & VENDORS.keys():
        vendor, own = VENDORS[probe], [device for device in devices if device.probe == probe]
        names = [name for name in vendor.visibility_variables if name in environ]
        for name in names if vendor.masks_nest else names[:1]:
            shown, remark = _visible(environ[name], own, vendor)
            detail = f"{name}={environ[name][:200]}{remark}"
            hidden |= {
                d.id: detail for d in own if d.in_capacity and not {d.id, d.parent} & {*shown}
            }
            own = [replace(d, index=shown.index(d.id)) for d in own if d.id in shown]
    return tuple(withhold(d, "masked", hidden[d.id]) if d.id in hidden else d for d in devices)


def _entries(mask: str, vendor: Vendor) -> Iterator[str]:
    for entry in (entry.strip().removeprefix(vendor.index_prefix) for entry in mask.split(",")):
        if vendor.reads_ranges and (span := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", entry)):
            yield from map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            yield entry


def _visible(mask: str, devices: Sequence[Device], vendor: Vendor) -> tuple[list[str], str]:
    """The ids that a mask names, and a remark if part of it was dropped.

    The list ends at the first entry that names no device, and a repeated entry voids it.
    """
    shown: list[str] = []
    for entry in _entries(mask, vendor):
        matches = _resolve(entry, devices, vendor)
        if len(matches) != 1:
            deliberate = entry in ("", "-1", "NoDevFiles")
            return (
                shown,
                "" if deliberate else f" (it ends at {entry[:50]}, which names no one device)",
            )
        if matches[0] in shown:
            return [], f" ({entry} is given twice)"
        shown.append(matches[0])
    return shown, ""


def _resolve(entry: str, devices: Sequence[Device], vendor: Vendor) -> list[str]:
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return [device.id for device in devices if device.index == int(entry)]
    if part := vendor.partition_entry(entry):
        ids = {f"{card}-{part[1]}" for card in _resolve(part[0], devices, vendor)}
        return [device.id for device in devices if device.id in ids]
    prefix = entry.lower()
    return [d.id for d in devices if prefix and (d.uuid or "").lower().startswith(prefix)]
