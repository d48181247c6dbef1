"""The environment variables that show a runtime the chosen devices."""

from collections.abc import Collection, Sequence
from enum import StrEnum

from nodetally.api import CannotTellError, Device, RefusedError
from nodetally_probes.vendors import all_vendors


class Ids(StrEnum):
    """How a visibility variable names devices. `uuid` holds only where the runtime reads them."""

    UUID = "uuid"
    INDEX = "index"


def visibility(
    devices: Sequence[Device], ids: Ids, masks: Collection[str], on_host: Sequence[Device]
) -> dict[str, str]:
    """The variables that show a runtime these devices of one vendor, and no other.

    `masks` are the variables that are set already. A mask that outranks our variable is overridden
    too. `on_host` are all the node's devices, which show whether `devices` are only some of the
    vendor's.
    """
    if (vendor := all_vendors().get(devices[0].probe)) is None:
        raise CannotTellError(f"this release does not know the probe {devices[0].probe}")
    if not vendor.visibility_variables:
        return {}
    *stronger, variable = vendor.visibility_variables
    if ids is Ids.UUID and vendor.reads_uuids and all(device.uuid for device in devices):
        return {variable: ",".join(str(device.uuid) for device in devices)}
    for device in devices:
        if device.index is None and ids is Ids.INDEX:
            raise RefusedError(f"{device.id} has no index; it can only be named by its UUID")
        if device.index is None:
            raise CannotTellError(f"{device.id} has neither a UUID nor an index")
    names = ",".join(f"{vendor.quirks.index_prefix}{device.index}" for device in devices)
    outer = {name: names for name in stronger if name in masks}
    if outer and vendor.quirks.masks_nest:
        names = ",".join(map(str, range(len(devices))))
    in_all = sum(device.probe == vendor.name and device.is_within_reach for device in on_host)
    subset = vendor.quirks.subset_variables.get(len(devices), {}) if in_all > len(devices) else {}
    return {**outer, variable: names, **vendor.quirks.index_order, **subset}
