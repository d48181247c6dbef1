"""What a scheduler should do about each device and about the node.

The merge puts these verdicts into the API, and everything else reads them there. They depend on
nothing but the rest of the node, so the client can fill them in for a daemon that sends none.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import Device, Health, Node, ProbeState, ProbeStatus, Verdict
from nodetally.api.node import EXCLUDE_WARNING
from nodetally.text import listed, printable, shortened

# These reasons come of how the host is set up, and some pass at every boot. Probation
# (`recovering`) is the device's own only if the fault before it was. One power or cooling event
# can slow a whole row.
NOT_OWN_FAULTS = (
    *("crippled", "slow"),
    *("recovering", "expected", "driver_not_bound"),
    *("fabric_not_ready", "confidential_not_ready", "compute_prohibited"),
)
CAN_TAKE_WORK = "It can take work"
# Cordons have reasons of any length and number, and the line of `check` must stay short.
_CORDON_CHARACTERS = 100
_BROKEN = (Health.UNHEALTHY, Health.MISSING)
_GRAVEST_FIRST = (Health.MISSING, Health.UNHEALTHY, Health.UNKNOWN, Health.DEGRADED)


class Judgement(NamedTuple):
    """A verdict, and one line that says why."""

    verdict: Verdict
    why: str = ""


def judged(node: Node) -> Node:
    """The node with a verdict on each device, and on the whole."""
    own, failed = judge_node_itself(node), {p.name for p in node.probes if p.has_failed}
    devices = []
    for device in node.devices:
        found = Judgement(_verdict(device, device.probe in failed), _first_reason(device))
        verdict, why = max(found, own, key=lambda judgement: judgement.verdict.gravity)
        # Copying a device is dear, and the merge makes a sound one with its verdict in place.
        is_right = (device.verdict, device.why) == (verdict, why)
        devices.append(device if is_right else replace(device, verdict=verdict, why=why))
    return with_devices(node, devices)


def without_cordons_of(owner: str, node: Node) -> Node:
    """The verdicts that the node and its devices would have if this owner lifted their cordons."""
    cordons = tuple(cordon for cordon in node.cordons if cordon.owner != owner)
    held, devices = {cordon.device for cordon in cordons}, []
    for device in node.devices:
        if device.has_reason("cordoned") and held.isdisjoint((None, device.parent, device.id)):
            reasons = tuple(reason for reason in device.reasons if reason.code != "cordoned")
            is_offered = all(reason.effect in ("note", "degraded") for reason in reasons)
            device = replace(device, reasons=reasons, allocatable=is_offered)
        devices.append(device)
    why = "; ".join(cordon.reason for cordon in cordons if cordon.reason and not cordon.device)
    resources = replace(node.resources, cordoned=None in held)
    node = replace(node, devices=tuple(devices), cordons=cordons, cordon_reason=why)
    return judged(replace(node, resources=resources))


def judge_node_itself(node: Node) -> Judgement:
    """The verdict that the node would have with no devices. It covers each of them."""
    if node.health is Health.UNHEALTHY:
        return Judgement(Verdict.FAULTY, printable(f"the node: {node.reasons[0].message}"))
    if node.resources.cordoned:
        why = f"the node is cordoned {node.cordon_reason}"
        return Judgement(Verdict.HELD, printable(why.strip()))
    return Judgement(Verdict.FINE)


def with_devices(node: Node, devices: Iterable[Device]) -> Node:
    """The node with only these devices, and the verdict that follows from theirs."""
    node = replace(node, devices=tuple(devices))
    counted = gravest_first(d for d in node.devices if d.in_capacity)
    verdicts = [judge_node_itself(node).verdict, *(d.verdict for d in counted if not is_hidden(d))]
    verdicts += [Verdict.UNKNOWN] if gaps(node) else []
    verdict = max(verdicts, key=lambda verdict: verdict.gravity)
    return replace(node, verdict=verdict, why=listed(_causes(node, counted)))


def is_hidden(device: Device) -> bool:
    """Whether it is held only for how it is set up, as by a mask. That holds nothing else."""
    return device.verdict is Verdict.HELD and not device.has_reason("cordoned", "paused")


def is_suspect(device: Device) -> bool:
    """Whether it, or its library, has hung or crashed, and will soon be cleared or convicted."""
    has_failed = device.has_reason("timed_out", "crashed", "library_timed_out")
    return device.verdict is Verdict.UNKNOWN and has_failed


def gaps(node: Node, among: Collection[str] | None = None) -> list[str]:
    """The probes that leave the map in doubt, each with its state."""
    counted = {device.probe for device in node.devices if device.in_capacity}

    def matters(probe: ProbeStatus) -> bool:
        # A probe that has not found any device may be hiding some. One whose devices are all
        # excluded does not matter.
        hiding = not probe.has_hardware and probe.state is not ProbeState.PAUSED
        return probe.name in counted or hiding or probe.state is ProbeState.STARTING

    return [
        f"{probe.name} {probe.state}"
        for probe in node.probes
        if not probe.can_tell and matters(probe) and (among is None or probe.name in among)
    ]


def failed_probes(node: Node) -> list[ProbeStatus]:
    """The probes whose failure is a known fault, because they have devices in capacity."""
    counted = {device.probe for device in node.devices if device.in_capacity}
    return [probe for probe in node.probes if probe.has_failed and probe.name in counted]


def totals(node: Node) -> str:
    """`GPU 7/8 (H100), TPU 4/4 (TPU-V4)`: allocatable out of capacity."""
    resources = node.resources
    types: dict[str, dict[str, None]] = {}
    for group in resources.accelerators:
        types.setdefault(group.resource, {})[group.type or "unknown type"] = None
    return (
        ", ".join(
            f"{name} {resources.allocatable[name]}/{resources.capacity[name]} ({', '.join(kinds)})"
            for name, kinds in types.items()
        )
        or "no accelerators"
    )


def gravest_first(devices: Iterable[Device]) -> list[Device]:
    """By health. A device on probation is on its way back, so it comes after the others."""

    def rank(device: Device) -> tuple[int, bool]:
        place = _GRAVEST_FIRST.index(device.health) if device.health in _GRAVEST_FIRST else 9
        return place, any(reason.code == "recovering" for reason in device.reasons[:1])

    return sorted(devices, key=rank)


def _verdict(device: Device, has_driver_failed: bool) -> Verdict:
    if device.allocatable:
        return Verdict.FINE
    if device.health in _BROKEN or has_driver_failed:
        return Verdict.FAULTY
    is_taken_out = device.has_reason("paused", "cordoned") or not device.in_capacity
    return Verdict.UNKNOWN if device.health is Health.UNKNOWN and not is_taken_out else Verdict.HELD


def _first_reason(device: Device) -> str:
    return printable(device.reasons[0].message) if device.reasons else CAN_TAKE_WORK


def _causes(node: Node, counted: Sequence[Device]) -> list[str]:
    """What takes the node out; else what leaves it in doubt; else what it offers, with remarks."""
    own = [f"node {node.health} ({reason.message})" for reason in node.reasons]
    out = own[:1] if node.health is Health.UNHEALTHY else []
    out += [f"{probe.name} {probe.state}" for probe in failed_probes(node)]
    out += [_name(device) for device in counted if device.health in _BROKEN]
    if node.resources.cordoned:
        reason = shortened(node.cordon_reason, _CORDON_CHARACTERS)
        out.append(f"node cordoned: {reason}" if reason else "node cordoned")
    elif held := [(d.id, r.message) for d in counted for r in d.reasons if r.code == "cordoned"]:
        first = f"{held[0][0]} {shortened(held[0][1], _CORDON_CHARACTERS)}"
        others = [id for id, _ in held[1:]]
        out += [first, *([f"also cordoned: {listed(others, 2)}"] if others else [])]
    if out:
        return out
    warnings = [f"warning: {w}" for w in node.warnings if not w.startswith(EXCLUDE_WARNING)]
    if doubts := gaps(node) or [_name(d) for d in counted if d.health is Health.UNKNOWN]:
        return [*doubts, *warnings]
    degraded = [_name(device) for device in counted if device.health is Health.DEGRADED]
    # A node that is healthy may still have notes, such as a site check that could not tell.
    remarks = [*own, *degraded] if node.health is Health.DEGRADED else [*degraded, *own]
    return [totals(node), *remarks, *warnings]


def _name(device: Device) -> str:
    codes = sorted((reason.code for reason in device.reasons), key=lambda code: code == "masked")
    return f"{device.id} {device.health}" + (f" ({codes[0]})" if codes else "")
