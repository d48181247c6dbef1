"""Filling in what is unknown now with what was last known, so that an adapter changes nothing."""

from dataclasses import replace

from nodetally.api import Node, ProbeState, Verdict
from nodetally.offers.totals import on_offer


def as_last_known(node: Node, last: Node | None) -> Node | None:
    """The node, with each `unknown` device as it was in `last`.

    None if the daemon is starting or its data is stale, and `last` cannot fill the gap.
    """
    before = {device.id: device for device in last.devices} if last else {}
    unknown = {d.id for d in node.devices if d.verdict is Verdict.UNKNOWN}
    is_starting = any(probe.state is ProbeState.STARTING for probe in node.probes)
    if is_starting and last:
        # A probe that is starting may not have listed all of its devices yet.
        kept = (d for d in last.devices if d.id not in {other.id for other in node.devices})
        node = replace(node, devices=(*node.devices, *kept))
    waiting = {d.id for d in node.devices if d.has_reason("starting", "stale")} & unknown
    if (is_starting and not last) or waiting - before.keys():
        return None
    if not (unknown or is_starting):
        return node
    devices = tuple(before.get(d.id, d) if d.id in unknown else d for d in node.devices)
    known = last or node
    # A resource may be new since `last`.
    ceilings = node.ceilings | known.ceilings
    capacity = node.resources.capacity | known.resources.capacity
    resources = replace(
        node.resources, labels=known.resources.labels, capacity=capacity, allocatable=ceilings
    )
    return on_offer(replace(node, devices=devices, resources=resources, ceilings=ceilings), {})
