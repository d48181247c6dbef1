"""Can this node take a job, and on which devices? Advice, not a reservation."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Self

from nodetally.api import Device, Fit, Health, Node, RefusedError, parse_bytes, parse_quantity
from nodetally.api.quantity import MAX_COUNT, exact
from nodetally.outputs import selection
from nodetally.outputs.variables import Ids, visibility
from nodetally.text import suggest
from nodetally_probes.vendors import all_vendors, quirks_of

_UNMEASURED = "its free memory is unknown"


@dataclass(frozen=True)
class Demand:
    """What a job needs."""

    count: Decimal
    resource: str
    types: tuple[str, ...]
    vendor: str | None
    # The memory that must be free on each device.
    memory_bytes: int | None
    # Remarks on parts of the request that may have been misunderstood.
    notes: tuple[str, ...] = ()

    @classmethod
    def parse(
        cls, count: str, resource: str, types: Iterable[str], vendor: str | None, memory: str | None
    ) -> Self:
        """Raises RefusedError for what no node could meet."""
        vendors = all_vendors().values()
        if resource not in (resources := dict.fromkeys(known.resource for known in vendors)):
            raise RefusedError(f"resource: {resource!r} is unknown; {suggest(resource, resources)}")
        selection.check_vendor(vendor)
        try:
            amount = parse_quantity(count, MAX_COUNT)
        except ValueError as error:
            raise RefusedError(f"count: {error}") from None
        try:
            needed = None if memory is None else parse_bytes(memory)
        except ValueError as error:
            raise RefusedError(f"memory: {error}") from None
        if not amount:
            raise RefusedError("count: it must be more than 0")
        if amount > 1 and amount % 1:
            raise RefusedError(
                f"count: {count} is neither whole devices nor a share of one, and the leftovers "
                f"of different devices do not add up; ask for {math.ceil(amount)}"
            )
        if amount < 1 and not any(v.divisible and v.resource == resource for v in vendors):
            raise RefusedError(f"count: a {resource} device cannot be shared; ask for 1")
        names = tuple(filter(None, (name.strip() for text in types for name in text.split(","))))
        return cls(amount, resource, names, vendor, needed, _unit_notes(memory or "", needed))


def _unit_notes(memory: str, needed: int | None) -> tuple[str, ...]:
    """No job needs less than a mebibyte, so such a bare number has lost its unit."""
    number = memory.strip()
    if not needed or needed >= 2**20 or not re.fullmatch(r"[+0-9.]+", number):
        return ()
    unit = "Gi" if needed < 1024 else "Mi"
    return (f"memory: {number} is taken as {needed} bytes; did you mean {number}{unit}?",)


def select(node: Node, demand: Demand) -> list[Device]:
    """The devices for a job; none if it does not fit."""
    if demand.count > exact(node.resources.allocatable.get(demand.resource, 0)):
        return []
    return _choose([d for d in _candidates(node, demand) if not _obstacle(d, demand)], demand)


def _candidates(node: Node, demand: Demand) -> list[Device]:
    alike = selection.matching(node, demand.vendor, demand.types)
    return [device for device in alike if device.resource == demand.resource]


def fit(node: Node, demand: Demand, ids: Ids = Ids.UUID) -> Fit:
    """Choose devices of one vendor, or say why there are none."""
    simulated, wanted = node.resources.simulated, math.ceil(demand.count)
    if chosen := select(node, demand):
        env = visibility(chosen, ids, node.masks, node.devices)
        return Fit(
            True, tuple(device.id for device in chosen), env, (), True, simulated, demand.notes
        )

    candidates = _candidates(node, demand)
    obstacles = {device.id: _obstacle(device, demand) for device in candidates}
    usable = [device for device in candidates if not obstacles[device.id]]
    if not candidates:
        asked = " ".join(filter(None, (demand.vendor, " or ".join(demand.types), demand.resource)))
        headline = (
            f"the node has no {asked}; it has: {selection.kinds(selection.matching(node, None))}"
        )
    elif _choose(usable, demand):
        offered = node.resources.allocatable[demand.resource]
        headline = f"limits and reservations leave {offered} {demand.resource} on offer"
    elif len(usable) >= wanted > len(_usable_together(usable)):
        limits = (quirks_of(device.probe).partition_rule for device in usable)
        headline = next(rule.text for rule in limits if rule)
    elif len(usable) >= wanted:
        headline = "a job cannot span vendors, or mix cards and partitions or their sizes"
    else:
        headline = f"{wanted} device(s) are needed, and {len(usable)} are suitable"
    doubts = selection.doubts(node, demand.vendor, demand.resource)
    unmeasured = [d for d in candidates if obstacles[d.id] == _UNMEASURED]
    if unmeasured and _choose([*usable, *unmeasured], demand):
        doubts.append("it depends on memory that cannot be measured")
    reasons = (
        headline,
        *(f"{id}: {obstacle}" for id, obstacle in obstacles.items() if obstacle),
        *(f"cannot tell: {doubt}" for doubt in doubts),
    )
    return Fit(False, (), {}, reasons, not doubts, simulated, demand.notes)


def _free(device: Device) -> float | None:
    return device.readings.get("memory_free_bytes")


def _obstacle(device: Device, demand: Demand) -> str | None:
    if not device.allocatable:
        return "; ".join(reason.message for reason in device.reasons)
    barring = (
        ("exclusive_in_use", "exclusive_process") if demand.count < 1 else ("exclusive_in_use",)
    )
    if barred := [reason.message for reason in device.reasons if reason.code in barring]:
        return "; ".join(barred)
    free, needed = _free(device), demand.memory_bytes
    if needed and free is None:
        return _UNMEASURED
    if needed is None and demand.count < 1:
        # With no figure given, a share of a device means that share of its memory.
        usable = (device.memory_bytes or 0) - (device.readings.get("memory_reserved_bytes") or 0)
        needed = int(demand.count * int(usable))
    if needed and free is not None and free < needed:
        return f"{int(free) >> 20} MiB are free, and {-(-needed >> 20)} MiB are needed"
    return None


def _usable_together(devices: Sequence[Device]) -> list[Device]:
    """The devices, best first, less the partitions that cannot be used beside earlier ones."""
    dropped: set[str] = set()
    for probe in {device.probe for device in devices}:
        if rule := quirks_of(probe).partition_rule:
            own = [device for device in devices if device.probe == probe]
            dropped |= {device.id for device in own} - set(rule.usable_together(own))
    return [device for device in devices if device.id not in dropped]


def _choose(usable: Sequence[Device], demand: Demand) -> list[Device]:
    """A share goes to the fullest device; whole devices are the emptiest, alike and close."""
    wanted, sign = math.ceil(demand.count), 1 if demand.count < 1 else -1

    def rank(device: Device) -> tuple[bool, bool, float]:
        free = _free(device)
        return device.health is not Health.HEALTHY, free is None, sign * (free or 0)

    whole = sorted((device for device in usable if device.parent is None), key=rank)
    by_type: dict[str | None, list[Device]] = {}
    for device in usable:
        if device.parent is not None:
            by_type.setdefault(device.type, []).append(device)
    together = (_usable_together(sorted(alike, key=rank)) for alike in by_type.values())
    fitting = {device.id for devices in together for device in devices}
    parts = sorted((device for device in usable if device.id in fitting), key=rank)
    healthy = [device for device in whole if device.health is Health.HEALTHY]
    groupings: tuple[Callable[[Device], Hashable], ...] = (
        lambda device: (device.probe, device.type, device.numa_node),
        lambda device: (device.probe, device.type),
        lambda device: (device.probe, device.numa_node),
        lambda device: device.probe,
    )
    # Cards and partitions never share a job, nor do partitions of different sizes.
    for pool, keys in ((healthy, groupings), (whole, groupings), (parts, groupings[:2])):
        for key in keys:
            groups: dict[Hashable, list[Device]] = {}
            for device in pool:
                group = groups.setdefault(key(device), [])
                group.append(device)
                if len(group) == wanted:
                    chosen = {member.id for member in group}
                    return [member for member in usable if member.id in chosen]
    return []
