"""What `fit` and the exports share: narrowing devices down."""

import re
from collections.abc import Collection, Iterable

from nodetally.api import CannotTellError, Device, Health, Node, RefusedError, Verdict
from nodetally.text import suggest
from nodetally.verdicts import gaps
from nodetally_probes.vendors import all_vendors, quirks_of


def types_of(device: Device) -> tuple[str, ...]:
    """Every type that a job may ask for and be given this device."""
    if device.type is None:
        return ()
    return device.type, *quirks_of(device.probe).aliases(device.type, device.memory_bytes)


def check_vendor(vendor: str | None) -> None:
    """Raises RefusedError for a name that is no vendor's."""
    makers = dict.fromkeys(known.maker for known in all_vendors().values())
    if vendor is not None and vendor not in makers:
        raise RefusedError(f"vendor: {vendor!r} is unknown; {suggest(vendor, makers)}")


def for_export(node: Node, vendor: str | None, type: str | None = None) -> list[Device]:
    """The chosen devices. Raises rather than export a guess, or nothing for a mistyped name."""
    require_certainty(node, vendor)
    chosen = matching(node, vendor, [type] if type else [])
    if (vendor or type) and not chosen:
        raise RefusedError(f"the node has no such device; it has: {kinds(matching(node, None))}")
    return chosen


def matching(node: Node, vendor: str | None, types: Collection[str] = ()) -> list[Device]:
    """The devices in capacity that are of this vendor and one of these types, if any is given."""
    check_vendor(vendor)
    wanted = {name.casefold() for name in types}
    return [
        device
        for device in node.devices
        if device.in_capacity
        and vendor in (None, device.vendor)
        and (not types or any(name.casefold() in wanted for name in types_of(device)))
    ]


def find(node: Node, name: str) -> Device:
    """The device that an operator names. Raises RefusedError."""
    if device := node.find(name):
        return device
    # A card comes before its partitions, which have its device file too.
    if owner := next((d for d in node.devices if name.strip() in d.device_files), None):
        return owner
    if sharing := node.with_serial(name):
        ids = ", ".join(card.id for card in sharing)
        raise RefusedError(f"several devices have the serial {name!r}; choose from {ids}")
    if re.fullmatch(r"(?:gpu[-: ]?)?[0-9]{1,3}", name.strip(), re.IGNORECASE):
        cards = (d for d in node.devices if not d.partition)
        ids = ", ".join(
            d.id if d.index is None else f"{d.id} (now {d.vendor} {d.index})" for d in cards
        )
        raise RefusedError(f"{name!r} is an index, and indexes shift; give an id: {ids or 'none'}")
    hint = suggest(name, [device.id for device in node.devices])
    raise RefusedError(f"no device has the id, UUID, PCI address or serial {name!r}; {hint}")


def named(node: Node, names: Collection[str]) -> list[Device]:
    """The named devices, with a split card's partitions in its place.

    With no names, every device in capacity that no mask hides.
    """
    if not names:
        return [d for d in node.devices if d.in_capacity and not d.has_reason("masked")]
    ids = {find(node, name).id for name in names}
    chosen = (device for device in node.devices if ids & {device.id, device.parent})
    return [device for device in chosen if not device.has_reason("partitioned")]


def notes_on(node: Node) -> list[str]:
    """What whoever exports a node should know of its own health."""
    if node.health is Health.HEALTHY:
        return []
    return [f"the node is {node.health}: {reason.message}" for reason in node.reasons[:1]]


def doubts(
    node: Node,
    vendor: str | None = None,
    resource: str | None = None,
    settled: Collection[str] = (),
) -> list[str]:
    """What keeps an answer about this vendor and resource, or about all, from being sure.

    The probes in `settled` are not asked about.
    """
    probes = [
        v.name
        for v in all_vendors().values()
        if vendor in (None, v.maker) and resource in (None, v.resource) and v.name not in settled
    ]
    unknown = (
        d for d in matching(node, vendor) if not d.allocatable and d.verdict is Verdict.UNKNOWN
    )
    # Denied access does not pass with time, so it must not hold up the answer about other devices.
    unread = (d for d in unknown if d.probe in probes and not d.has_reason("access_denied"))
    return gaps(node, probes) or [f"{device.id} {device.reasons[0].code}" for device in unread]


def require_certainty(node: Node, vendor: str | None = None, settled: Collection[str] = ()) -> None:
    """Raises CannotTellError if there is any doubt."""
    if found := doubts(node, vendor, settled=settled):
        raise CannotTellError(f"cannot tell what the node has: {', '.join(found)}")


def kinds(devices: Iterable[Device]) -> str:
    """`nvidia H100, metax MXC500`, for messages."""
    names = dict.fromkeys(f"{device.vendor} {device.type or '(no type)'}" for device in devices)
    return ", ".join(names) or "none"
