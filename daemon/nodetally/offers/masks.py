"""`CUDA_VISIBLE_DEVICES` and its kin, read as the runtimes read them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from nodetally import rules
from nodetally.api import Device, Verdict
from nodetally.rules.reasons import Cause, reason_for, withhold
from nodetally.text import printable
from nodetally_probes.api import Vendor
from nodetally_probes.vendors import all_vendors


def apply_masks(devices: Sequence[Device], environ: Mapping[str, str]) -> tuple[Device, ...]:
    """Withhold the devices that a variable hides. Each vendor reads its variable for itself."""
    hidden: dict[str, str] = {}
    for probe in {device.probe for device in devices} & all_vendors().keys():
        vendor, own = all_vendors()[probe], [device for device in devices if device.probe == probe]
        for name in _in_force(vendor, environ):
            if read_mask := vendor.quirks.read_mask:
                shown, remark = read_mask(environ[name], own, environ)
            else:
                shown, remark = _visible(environ[name], own, vendor)
            detail = f"{name}={environ[name][:200]}{remark}"
            hidden |= {
                d.id: detail for d in own if d.in_capacity and not {d.id, d.parent} & {*shown}
            }
            own = [replace(d, index=shown.index(d.id)) for d in own if d.id in shown]
    return tuple(_masked(d, hidden[d.id]) if d.id in hidden else d for d in devices)


def _masked(device: Device, detail: str) -> Device:
    reason = reason_for(Cause("masked", detail), rules.RULES["masked"])
    if device.verdict is Verdict.FINE:
        device = replace(device, verdict=Verdict.HELD, why=printable(reason.message))
    return withhold(device, reason)


def _in_force(vendor: Vendor, environ: Mapping[str, str]) -> list[str]:
    """The variables that the runtime applies, in order."""
    names = [name for name in vendor.visibility_variables if name in environ]
    fallback = vendor.quirks.fallback_variable
    if fallback and fallback in environ and vendor.visibility_variables[-1] not in environ:
        names.append(fallback)
    return names if vendor.quirks.masks_nest else names[:1]


def _entries(mask: str, vendor: Vendor) -> Iterator[str]:
    for entry in (
        entry.strip().removeprefix(vendor.quirks.index_prefix) for entry in mask.split(",")
    ):
        if vendor.quirks.reads_ranges and (
            span := re.fullmatch(r"([0-9]{1,9})-([0-9]{1,9})", entry)
        ):
            yield from map(str, range(int(span[1]), int(span[2]) + 1))
        else:
            yield entry


def _visible(mask: str, devices: Sequence[Device], vendor: Vendor) -> tuple[list[str], str]:
    """The ids that a mask names, and a remark if part of it was dropped.

    The list ends at the first entry that names no device, and a repeated entry may void it.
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
        if matches[0] not in shown:
            shown.append(matches[0])
        elif not vendor.quirks.ignores_repeats:
            return [], f" ({entry} is given twice)"
    return shown, ""


def _resolve(entry: str, devices: Sequence[Device], vendor: Vendor) -> list[str]:
    if re.fullmatch(r"[0-9]{1,9}", entry):
        return [device.id for device in devices if device.index == int(entry)]
    if socket := re.fullmatch(r"[Ss]([0-9]{1,9})", entry):
        return [d.id for d in devices if d.parent is None and d.socket_id == int(socket[1])]
    if part := vendor.quirks.partition_entry(entry):
        cards, name = _resolve(part[0], devices, vendor), part[1].name
        return [
            d.id for d in devices if d.parent in cards and d.partition and d.partition.name == name
        ]
    prefix = entry.lower()
    return [d.id for d in devices if prefix and (d.uuid or "").lower().startswith(prefix)]
