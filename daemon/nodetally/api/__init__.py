"""The shapes of the HTTP API, its quantities and its errors. These names are public and stay.

Attributes have the JSON's names. A later release may add fields and the members of an enum.
"""

from nodetally.api.errors import CannotTellError, RefusedError
from nodetally.api.node import (
    AcceleratorGroup,
    Device,
    Health,
    Node,
    Occupancy,
    ProbeStatus,
    Reason,
    ResourceMap,
    Verdict,
)
from nodetally.api.quantity import parse_bytes, parse_quantity
from nodetally.api.record import Cordon, Event, Pod, Usage, Workload
from nodetally.api.responses import Fit
from nodetally.api.sources import CheckResult, CheckState, KernelLogStatus, LogState, Port
from nodetally_probes.api import Partition, ProbeState, Process

__all__ = [
    "AcceleratorGroup",
    "CannotTellError",
    "CheckResult",
    "CheckState",
    "Cordon",
    "Device",
    "Event",
    "Fit",
    "Health",
    "KernelLogStatus",
    "LogState",
    "Node",
    "Occupancy",
    "Partition",
    "Pod",
    "Port",
    "ProbeState",
    "ProbeStatus",
    "Process",
    "Reason",
    "RefusedError",
    "ResourceMap",
    "Usage",
    "Verdict",
    "Workload",
    "parse_bytes",
    "parse_quantity",
]
