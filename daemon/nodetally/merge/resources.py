"""Adding devices, the host and the settings up into the resource map."""

from collections.abc import Sequence
from decimal import Decimal

from nodetally.api import Device, ResourceMap
from nodetally.api.node import LABEL_PREFIX
from nodetally.api.quantity import plain
from nodetally.merge.inputs import Inputs
from nodetally.offers.totals import device_labels, groups_of, totals_of
from nodetally.settings import Settings
from nodetally.text import is_label_value


def resource_map(devices: Sequence[Device], inputs: Inputs, cordoned: bool) -> ResourceMap:
    """The node's totals and labels. `allocatable` is the most there could be: see `on_offer`."""
    settings, host = inputs.settings, inputs.host
    listings = [report.listing for report in inputs.reports.values() if report.listing]
    groups = groups_of(devices)
    counted, _ = totals_of(groups)
    measured = {"CPU": host.cpus, "memory": host.memory_bytes}
    capacity = {name: Decimal(amount) for name, amount in measured.items() if amount is not None}
    capacity |= {name: Decimal(amount) for name, amount in counted.items()}
    for name in (name for listing in listings for name in listing.resources):
        capacity.setdefault(name, Decimal(1))
    capacity |= settings.resources

    labels = device_labels(devices)
    for listing in listings:
        labels |= {key: value for key, value in listing.labels.items() if is_label_value(value)}
    labels |= settings.labels
    if settings.demo:
        labels[f"{LABEL_PREFIX}simulated"] = "true"
    return ResourceMap(
        node=host.name,
        capacity={name: plain(amount) for name, amount in capacity.items()},
        allocatable={name: _ceiling(name, total, settings) for name, total in capacity.items()},
        accelerators=groups,
        labels=dict(sorted(labels.items())),
        cordoned=cordoned,
        simulated=settings.demo,
    )


def _ceiling(name: str, amount: Decimal | int, settings: Settings) -> int | float:
    """What is left of a resource after its reservation, up to its limit."""
    left = max(amount - settings.reserved.get(name, Decimal(0)), Decimal(0))
    return plain(min(left, settings.limits.get(name, left)))
