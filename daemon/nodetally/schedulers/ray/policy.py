"""When a Ray node must leave, and with what it may join. A drain cannot be undone."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import CannotTellError, Device, Node, Reason, RefusedError, Verdict
from nodetally.flaps import Flaps
from nodetally.outputs.ray import RayNode
from nodetally.verdicts import judge_node_itself

# How long a device must be good before it joins again, after its first fault, its second, and so
# on. Its faults are forgotten once it has been good for twice the longest of these times.
_HOLD_SECONDS = (0, 30, 120, 600, 3600, 6 * 3600)


class Departure(NamedTuple):
    """What a running node must do, and why. Only a device's own fault ends its tasks."""

    verdict: Verdict
    why: str = ""
    ends_tasks: bool = False


def cause_to_leave(node: Node, running: RayNode) -> Departure:
    """The gravest verdict among the node's own and those of the devices that it hands out."""
    causes = [Departure(*judge_node_itself(node)), *_of_devices(node, running)]
    return max(causes, key=lambda cause: (cause.ends_tasks, cause.verdict.gravity))


def _of_device(device: Device) -> Departure:
    return Departure(device.verdict, f"{device.id}: {device.why}", device.own_fault)


def _of_devices(node: Node, running: RayNode) -> Iterator[Departure]:
    by_uuid = {device.uuid: device for device in node.devices if device.uuid}
    by_id = {device.id: device for device in node.devices}
    variables = ",".join(running.env.values())
    for given in running.devices:
        device = by_uuid.get(given.uuid or "") or by_id.get(given.id)
        # A card that is dead may be known by its address alone, and without its partitions.
        if device is None or device.uuid not in (given.uuid, None):
            if card := by_id.get(given.parent or ""):
                yield _of_device(card)
            if any(probe.name == given.probe and probe.can_tell for probe in node.probes):
                yield Departure(Verdict.HELD, f"{given.id} is no longer in the map")
            continue
        yield _of_device(device)
        by_index = not (given.uuid and given.uuid in variables)
        if by_index and device.allocatable and device.index != given.index:
            yield Departure(Verdict.HELD, f"{given.id} has another index now")


class Planner:
    """Plans the next node, and keeps a device that fails again and again out of it."""

    def __init__(self, plan: Callable[[Node], RayNode], theirs: RayNode) -> None:
        """`theirs` holds the resources and labels among the user's arguments."""
        self._plan, self._theirs = plan, theirs
        self._faults: dict[str, Flaps] = {}

    def observe(self, node: Node, now: float) -> None:
        """Count each device's own faults."""
        for device in node.devices:
            faults = self._faults.get(device.id, Flaps())
            if faults.has_been_good(now, 2 * _HOLD_SECONDS[-1]):
                faults = Flaps()
            if device.own_fault:
                self._faults[device.id] = faults.failing(now)
            elif device.allocatable:
                self._faults[device.id] = faults.working(now)

    def plan(self, node: Node, now: float) -> RayNode:
        """Raises CannotTellError or RefusedError."""
        devices = tuple(self._held_back(device, now) for device in node.devices)
        # The devices of a failed driver are known to be out, so another vendor's may join.
        probes = tuple(probe for probe in node.probes if not probe.has_failed)
        # The user's count of devices acts as a limit, so faults of the spare devices do not matter.
        counts, allocatable = self._their_counts(node), node.resources.allocatable
        limited = {name: min(most, counts.get(name, most)) for name, most in allocatable.items()}
        resources = replace(node.resources, allocatable=limited)
        try:
            plan = self._plan(replace(node, resources=resources, devices=devices, probes=probes))
        except RefusedError as error:
            is_known = all(device.is_identified for device in devices if device.in_capacity)
            if is_known and probes == node.probes:
                raise
            # The type that was asked for may be that of a card which cannot give its name.
            raise CannotTellError(f"waiting for a driver or a card to work: {error}") from None
        # For every resource but the counts of devices, the user's own amount wins.
        plan.resources |= {k: v for k, v in self._theirs.resources.items() if k not in counts}
        plan.labels |= self._theirs.labels
        return plan

    def wants_devices(self, node: Node) -> bool:
        """False where the host has none, or the user has asked for none."""
        counts = self._their_counts(node)
        return any(counts.get(d.resource or "") != 0 for d in node.devices if d.in_capacity)

    def _their_counts(self, node: Node) -> dict[str, int]:
        names = {device.resource for device in node.devices}
        return {k: math.ceil(v) for k, v in self._theirs.resources.items() if k in names}

    def _held_back(self, device: Device, now: float) -> Device:
        faults = self._faults.get(device.id, Flaps())
        count = len(faults.began)
        seconds = _HOLD_SECONDS[min(max(count, 1), len(_HOLD_SECONDS)) - 1]
        if not device.allocatable or faults.has_been_good(now, seconds):
            return device
        message = f"it has failed {count} times, and must stay good for {seconds}s"
        return replace(device, allocatable=False, reasons=(Reason("flapping", message, ""),))
