"""The node, as the API gives it. Fields may be added; none is removed or changes its meaning."""

from dataclasses import dataclass, field, replace
from typing import Annotated

from pydantic import WithJsonSchema

from nodetally.api.record import Cordon, Pod, Usage, Workload
from nodetally.api.sources import CheckResult, KernelLogStatus, Port, SourceStatus
from nodetally_probes.api import READINGS, Partition, ProbeState, Process
from nodetally_probes.api.pci import parse_address
from nodetally_probes.api.report import OpenEnum

TYPE_PREFIX = "accelerator_type:"
TYPE_LABEL = "ray.io/accelerator-type"
LABEL_PREFIX = "nodetally/"
# The start of the one warning that may be no fault: nodes can share their settings.
EXCLUDE_WARNING = "exclude: no device here matches "
# The failed states are listed, so that a state which only a later release knows drains no node.
FAILED_STATES = (
    ProbeState.NO_LIBRARY,
    ProbeState.DRIVER_NOT_LOADED,
    ProbeState.VERSION_MISMATCH,
    ProbeState.ACCESS_DENIED,
    ProbeState.TIMED_OUT,
    ProbeState.CRASHED,
    ProbeState.STUCK,
    ProbeState.FAILED,
)

Readings = Annotated[
    dict[str, int | float | None],
    WithJsonSchema(
        {
            "type": "object",
            "properties": {
                reading.name: {"type": ["number", "null"], "description": reading.help}
                for reading in READINGS
            },
        }
    ),
]


class Health(OpenEnum):
    """`degraded` still takes work. `unknown` means that we could not ask, or the data is stale."""

    HEALTHY = "healthy"
    DEGRADED = "degraded"
    UNKNOWN = "unknown"
    UNHEALTHY = "unhealthy"
    MISSING = "missing"


class Verdict(OpenEnum):
    """What a scheduler should do: use it, change nothing, give it no new work, or take it out."""

    FINE = "fine"
    UNKNOWN = "unknown"
    HELD = "held"
    FAULTY = "faulty"

    @property
    def gravity(self) -> int:
        """A rank for finding the gravest verdict. A later release's verdict ranks as `unknown`."""
        return {"fine": 0, "held": 2, "faulty": 3}.get(self, 1)

    @property
    def is_out(self) -> bool:
        """Whether the device or the node must get no new work."""
        return self in (Verdict.HELD, Verdict.FAULTY)


class Occupancy(OpenEnum):
    """`leftover` is memory in use with no process on the device."""

    IDLE = "idle"
    IN_USE = "in_use"
    LEFTOVER = "leftover"


@dataclass(frozen=True)
class Reason:
    """Why a device or the node is not healthy or not offered, and what to do about it."""

    code: str
    message: str
    remedy: str
    # When the reason began, in RFC 3339; None only from an earlier release.
    since: str | None = None
    # Which port or site check a reason of the node is about.
    subject: str | None = None
    # Lines for a shell that carry the remedy out. Pasting all of them does no harm.
    commands: tuple[str, ...] = ()
    # What this reason alone costs, such as `degraded`; empty from an earlier release.
    effect: str = ""
    # The kind of remedy, if it is to `reset` the card, to `reboot`, or to `replace` the card.
    cure: str | None = None


@dataclass(frozen=True)
class Device:
    """A card, or a partition of one."""

    id: str
    vendor: str
    resource: str | None
    health: Health
    allocatable: bool
    in_capacity: bool
    # The name of the probe that reads it; empty if none does.
    probe: str = ""
    type: str | None = None
    product: str | None = None
    uuid: str | None = None
    pci_address: str | None = None
    index: int | None = None
    minor: int | None = None
    socket_id: int | None = None
    # The card of a partition or of a virtual function.
    parent: str | None = None
    partition: Partition | None = None
    memory_bytes: int | None = None
    driver_version: str | None = None
    runtime_version: str | None = None
    compute_capability: str | None = None
    numa_node: int | None = None
    local_cpus: str | None = None
    link_peers: tuple[str, ...] = ()
    fabric_clique: str | None = None
    device_files: tuple[str, ...] = ()
    reasons: tuple[Reason, ...] = ()
    readings: Readings = field(default_factory=dict)
    throttle_reasons: tuple[str, ...] | None = None
    # In the order of their last event.
    event_counts: dict[str, int] = field(default_factory=dict)
    # None unless `processes` is set and the vendor can list them.
    processes: tuple[Process, ...] | None = None
    # Reported whatever `processes` is set to. None if the occupancy is unknown.
    occupancy: Occupancy | None = None
    # What a vendor's support ticket asks for. A partition has its card's values.
    serial: str | None = None
    part_number: str | None = None
    firmware_version: str | None = None
    slot: str | None = None
    # How often its card was withdrawn for a fault in the last 30 days.
    recent_faults: int = 0
    # Its last Xid since the last `clear`, or 0; None for a vendor that has no Xids.
    last_xid: int | None = None
    # Empty unless `processes` is set.
    usage: tuple[Usage, ...] = ()
    verdict: Verdict = Verdict.UNKNOWN
    # The verdict's cause, in one line. An earlier release sends neither, so the client fills in
    # both `verdict` and `why`.
    why: str = ""
    # Whether the device is faulty by a fault of its own, and not by the node's or its driver's.
    own_fault: bool = False
    # Empty unless `processes` is set and a kubelet answers.
    pods: tuple[Pod, ...] = ()
    # The version of the image in an NVIDIA card's InfoROM, which a vendor's ticket asks for.
    inforom_version: str | None = None
    # For how long each of `throttle_reasons` has held since the daemon started, `idle` aside.
    throttled_seconds: dict[str, float] = field(default_factory=dict)
    # How often `nodetally repair` has tried the card, by the outcome.
    repairs: dict[str, int] = field(default_factory=dict)

    @property
    def is_identified(self) -> bool:
        """False for a card that was dead before it could give its name."""
        return self.product is not None or self.health in (Health.HEALTHY, Health.DEGRADED)

    @property
    def is_within_reach(self) -> bool:
        """False for a card that is on the bus, but that no runtime here could see."""
        return not self.has_reason("passed_through", "not_given", "never_listed")

    def has_reason(self, *codes: str) -> bool:
        """Whether one of the codes is among the reasons."""
        return any(reason.code in codes for reason in self.reasons)


@dataclass(frozen=True)
class AcceleratorGroup:
    """Devices that are alike, counted before limits and reservations."""

    vendor: str
    resource: str
    type: str | None
    product: str | None
    memory_bytes: int | None
    capacity: int
    allocatable: int


@dataclass(frozen=True)
class ResourceMap:
    """Scheduling facts only, so that it changes only when a scheduler should care."""

    node: str
    capacity: dict[str, int | float]
    allocatable: dict[str, int | float]
    accelerators: tuple[AcceleratorGroup, ...]
    labels: dict[str, str]
    cordoned: bool = False
    simulated: bool = False


@dataclass(frozen=True)
class ProbeStatus:
    """How asking one vendor is going."""

    name: str
    state: ProbeState
    message: str
    remedy: str
    has_hardware: bool
    driver_version: str | None = None
    runtime_version: str | None = None
    library: str | None = None
    last_success_timestamp: float | None = None
    poll_seconds: float | None = None
    polls: int = 0
    worker_starts: int = 0
    workers: int = 0
    discarded: int = 0
    # What limits the probe without being a fault, such as a query that needs root.
    notes: tuple[str, ...] = ()

    @property
    def can_tell(self) -> bool:
        """Whether this vendor's part of the map is an answer rather than a gap."""
        return self.state in (ProbeState.OK, ProbeState.NO_HARDWARE)

    @property
    def has_failed(self) -> bool:
        """Whether the gap is a fault, and not merely a wait."""
        return self.state in FAILED_STATES


@dataclass(frozen=True)
class Node:
    """The map, the devices and the probes, all of one instant."""

    resources: ResourceMap
    devices: tuple[Device, ...]
    probes: tuple[ProbeStatus, ...]
    # Trouble of the daemon's own, such as a state folder that cannot be written.
    warnings: tuple[str, ...] = ()
    # The tokens of the operators' marks that are in force.
    marks: tuple[str, ...] = ()
    cordon_reason: str = ""
    # The visibility variables that are in force.
    masks: tuple[str, ...] = ()
    # Whose CPUs and memory the map holds: `host` or `cgroup`.
    scope: str = "host"
    # What would be allocatable if every device in capacity could take work.
    ceilings: dict[str, int | float] = field(default_factory=dict)
    # The `[reserved]` table, which a command needs to apply a mask of its own.
    reserved: dict[str, int | float] = field(default_factory=dict)
    # What is wrong with the node itself rather than with one device. The gravest comes first.
    health: Health = Health.HEALTHY
    reasons: tuple[Reason, ...] = ()
    kernel_log: KernelLogStatus = field(default_factory=KernelLogStatus)
    ports: tuple[Port, ...] = ()
    checks: tuple[CheckResult, ...] = ()
    cordons: tuple[Cordon, ...] = ()
    # The gravest of the node's own verdict and those of the devices in its capacity.
    verdict: Verdict = Verdict.UNKNOWN
    why: str = ""
    # The setting `enforce`. While it is false, the adapters take nothing out.
    enforce: bool = True
    # The polled sources, by name. A source that has not been read yet is absent.
    sources: dict[str, SourceStatus] = field(default_factory=dict)

    def find(self, name: str) -> Device | None:
        """The device with this id, UUID, PCI address or serial, in any letter case."""
        wanted = parse_address(name) or name.strip().lower()
        by_id = (device for device in self.devices if device.id.lower() == wanted)
        others = (d for d in self.devices if wanted in (d.pci_address, d.uuid and d.uuid.lower()))
        if found := next(by_id, None) or next(others, None):
            return found
        # The GPUs of one board share its serial, which then names none of them.
        cards = self.with_serial(name)
        return cards[0] if len(cards) == 1 else None

    def with_serial(self, serial: str) -> list[Device]:
        """The cards that have this serial."""
        cards = (device for device in self.devices if device.serial and not device.partition)
        return [card for card in cards if str(card.serial).lower() == serial.strip().lower()]


def workloads_of(device: Device) -> dict[Workload, list[Process]]:
    """The workloads on a device, each with its processes. A pod may have no visible process."""
    found: dict[Workload, list[Process]] = {}
    for process in device.processes or ():
        found.setdefault(Workload.of(process), []).append(process)
    seen = {(workload.namespace, workload.pod) for workload in found}
    unseen = (pod for pod in device.pods if (pod.namespace, pod.name) not in seen)
    return found | {Workload("pod", namespace=p.namespace, pod=p.name): [] for p in unseen}


def with_partition(device: Device) -> Device:
    """Fill in `partition` from the id, for a device from metrics or from an earlier release."""
    prefix = f"{device.parent}-"
    if device.partition or not (device.parent and device.id.startswith(prefix)):
        return device
    return replace(device, partition=Partition.named(device.id.removeprefix(prefix)))
