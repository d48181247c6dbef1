"""The node as an adapter must see it while `enforce` is false, so that it takes nothing out."""

from dataclasses import replace

from nodetally.api import Device, Health, Node, Verdict
from nodetally.offers.totals import on_offer


def as_enforced(node: Node, instead: Verdict = Verdict.FINE) -> Node:
    """Unless the node enforces, offer what is out or in doubt, with the verdict `instead`."""
    if node.enforce:
        return node

    def overrule(device: Device) -> Device:
        if (
            device.allocatable
            or not device.in_capacity
            or device.has_reason("masked", "no_partitions")
        ):
            return device
        # A card that its library does not list could not be given to a job.
        if device.index is None and instead is Verdict.FINE:
            return device
        return replace(device, allocatable=True, verdict=instead, own_fault=False)

    resources = replace(node.resources, cordoned=False, allocatable=node.ceilings)
    devices = tuple(map(overrule, node.devices))
    return on_offer(replace(node, resources=resources, devices=devices, health=Health.HEALTHY), {})
