"""What `fit` and the exports share: narrowing devices down, and naming them to a runtime."""

from collections.abc import Collection, Iterable, Sequence
from enum import StrEnum

from nodetally.model import Device, Node
from nodetally.outputs.verdict import CannotTellError, RefusedError, gaps
from nodetally.text import suggest
from nodetally_probes.vendors import VENDORS

VENDOR_NAMES = tuple(dict.fromkeys(vendor.maker for vendor in VENDORS.values()))


class Ids(StrEnum):
    """How a visibility variable names devices. `uuid` holds only where the runtime reads them."""

    UUID = "uuid"
    INDEX = "index"


def types_of(device: Device) -> tuple[str, ...]:
    """Every type that a job may ask for and be given this device."""
    if device.type is None:
        return ()
    # A daemon of a later release may know vendors that this command does not.
    vendor = VENDORS.get(device.probe)
    return device.type, *(vendor.aliases(device.type, device.memory_bytes) if vendor else ())


def matching(node: Node, vendor: str | None, types: Collection[str] = ()) -> list[Device]:
    """The devices in capacity that are of this vendor and one of these types, if any is given."""
    if vendor is not None and vendor not in VENDOR_NAMES:
        raise RefusedError(f"vendor: {vendor!r} is unknown; {suggest(vendor, VENDOR_NAMES)}")
    return [
        device
        for device in node.devices
        if device.in_capacity
        and vendor in (None, device.vendor)
        and (not types or any(name in types for name in types_of(device)))
    ]


def doubts(node: Node, vendor: str | None = None) -> list[str]:
    """What keeps an answer about this vendor, or about all, from being sure."""
    probes = [name for name, facts in VENDORS.items() if vendor in (None, facts.maker)]
    unread = (d for d in matching(node, vendor) if d.has_reason("stale", "starting"))
    return gaps(node, probes) or [f"{device.id} {device.reasons[0].code}" for device in unread]


def require_certainty(node: Node, vendor: str | None = None) -> None:
    """An export that may be wrong is worse than none."""
    if found := doubts(node, vendor):
        raise CannotTellError(f"cannot tell what the node has: {', '.join(found)}")


def kinds(devices: Iterable[Device]) -> str:
    """`nvidia H100, metax MXC500`, for messages."""
    names = dict.fromkeys(f"{device.vendor} {device.type or '(no type)'}" for device in devices)
    return ", ".join(names) or "none"


def visibility(devices: Sequence[Device], probe: str, ids: Ids) -> dict[str, str]:
    """The variables that show a runtime these devices of one vendor, and no other."""
    vendor = VENDORS[probe]
    if not vendor.visibility_variables:
        return {}
    variable = vendor.visibility_variables[-1]
    if ids is Ids.UUID and vendor.reads_uuids and all(device.uuid for device in devices):
        return {variable: ",".join(str(device.uuid) for device in devices)}
    for device in devices:
        if device.index is None and ids is Ids.INDEX:
            raise RefusedError(f"{device.id} has no index; it can only be named by its UUID")
        if device.index is None:
            raise CannotTellError(f"{device.id} has neither a UUID nor an index")
    names = (f"{vendor.index_prefix}{device.index}" for device in devices)
    return {variable: ",".join(names), **vendor.index_order}
