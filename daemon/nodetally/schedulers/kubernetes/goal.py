"""What the Node object should say, given all that the daemon has answered so far."""

import math
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import Device, Health, Node, ProbeState, ProbeStatus, Verdict
from nodetally.outputs.check import Status, check_node, line_for_schedulers
from nodetally.outputs.last_known import as_last_known
from nodetally.schedulers.kubernetes.patches import NodeCondition
from nodetally.verdicts import NOT_OWN_FAULTS, with_devices

# Long enough for a restart or an upgrade of the daemon to pass unnoticed.
UNKNOWN_AFTER_SECONDS = 120
_ALSO_CLOSING = ("cordoned", *(code for code in NOT_OWN_FAULTS if code != "recovering"))
_FINE = NodeCondition("False", "AcceleratorsHealthy", "No accelerator has a known fault")


class Goal(NamedTuple):
    """What the Node should say. A part that is None is unknown, and is left as it is."""

    node: Node | None = None
    condition: NodeCondition | None = None
    is_closed: bool | None = None
    # What the condition is about, without its wording. A change of the causes is worth an Event.
    causes: frozenset[str] = frozenset()

    def completed_by(self, earlier: "Goal") -> "Goal":
        """This goal, with its unknown parts taken from an earlier goal."""
        told = self if self.condition else earlier
        is_closed = earlier.is_closed if self.is_closed is None else self.is_closed
        return Goal(self.node or earlier.node, told.condition, is_closed, told.causes)


class Goals:
    """Remembers the last known node, and since when the node's state has been unknown."""

    def __init__(self) -> None:
        self._known: Node | None = None
        self._doubted_since = math.inf

    def next(self, node: Node | None, trouble: str, now: float) -> Goal:
        """`node` is None if the daemon gave no answer, and `trouble` then says why."""
        why = line_for_schedulers(node) if node else trouble
        known = node and as_last_known(node, self._known)
        self._known = known or self._known
        is_closed = _is_closed(node) if node else None
        # A pause closes the node, but says nothing about its health.
        if node is None or check_node(node).status is Status.CANNOT_TELL:
            self._doubted_since = min(self._doubted_since, now)
            is_overdue = now >= self._doubted_since + UNKNOWN_AFTER_SECONDS
            reason = "Paused" if node and node.verdict.is_out else "CannotTell"
            return Goal(
                known, NodeCondition("Unknown", reason, why) if is_overdue else None, is_closed
            )
        self._doubted_since = math.inf
        if not node.verdict.is_out:
            return Goal(known, _FINE, is_closed)
        reason = "AcceleratorFault" if node.verdict is Verdict.FAULTY else "Cordoned"
        return Goal(known, NodeCondition("True", reason, why), is_closed, _causes(node))


def _is_closed(node: Node) -> bool | None:
    """Whether to keep new pods off the node.

    In a cluster the driver often comes in a pod, which a taint would keep out for good. So the
    devices of a driver that is absent do not count, whatever else is wrong with them.
    """
    absent = {probe.name for probe in node.probes if _lacks_driver(probe, node)}
    rest = with_devices(
        replace(node, probes=tuple(probe for probe in node.probes if probe.name not in absent)),
        (_during_probation(device) for device in node.devices if device.probe not in absent),
    )
    return rest.verdict.is_out if rest.verdict.is_out or rest.verdict is Verdict.FINE else None


def _lacks_driver(probe: ProbeStatus, node: Node) -> bool:
    present = [
        device
        for device in node.devices
        if device.probe == probe.name and device.in_capacity and device.health is not Health.MISSING
    ]
    is_unbound = bool(present) and all(d.has_reason("driver_not_bound") for d in present)
    return is_unbound or probe.state in (ProbeState.NO_LIBRARY, ProbeState.DRIVER_NOT_LOADED)


def _during_probation(device: Device) -> Device:
    """Make a device `unknown` if its driver has just come back, so the taint stays as it is."""
    is_returning = device.has_reason("recovering") and not device.own_fault
    is_all = not any(reason.code in _ALSO_CLOSING for reason in device.reasons)
    return replace(device, verdict=Verdict.UNKNOWN) if is_returning and is_all else device


def _causes(node: Node) -> frozenset[str]:
    out = (device for device in node.devices if device.in_capacity and device.verdict.is_out)
    return frozenset(
        (
            # A device's reason is left out, since a flapping device has another reason each time.
            *(f"{device.id} {device.verdict} {device.own_fault}" for device in out),
            *(f"{reason.subject} {reason.code}" for reason in node.reasons[:1]),
            *(f"{cordon.device} {cordon.reason}" for cordon in node.cordons),
        )
    )
