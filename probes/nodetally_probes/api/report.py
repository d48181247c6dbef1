"""What a probe can say. Probes state facts; the daemon's merge judges them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, Self

# A library that claims more devices than this is taken to be broken.
MAX_SLOTS = 1024


class OpenEnum(StrEnum):
    """Accepts any text as a member, so that a client can read a later release's answers."""

    @classmethod
    def _missing_(cls, value: object) -> Self | None:
        if not isinstance(value, str):
            return None
        member = str.__new__(cls, value)
        member._name_, member._value_ = value.upper(), value
        return member


class ProbeState(OpenEnum):
    """How asking one vendor went."""

    OK = "ok"
    STARTING = "starting"
    PAUSED = "paused"
    STALE = "stale"
    NO_HARDWARE = "no_hardware"
    NO_LIBRARY = "no_library"
    DRIVER_NOT_LOADED = "driver_not_loaded"
    VERSION_MISMATCH = "version_mismatch"
    ACCESS_DENIED = "access_denied"
    TIMED_OUT = "timed_out"
    CRASHED = "crashed"
    STUCK = "stuck"
    FAILED = "failed"
    # The library does not answer, and has not yet been silent for `grace`.
    SILENT = "silent"
    # The daemon cannot keep a worker running, which says nothing about the library.
    NO_WORKER = "no_worker"
    # Only in a replay, of a file that holds nothing from the library.
    NOT_RECORDED = "not_recorded"


class Finding(StrEnum):
    """Something observed about one device. The health policy decides what it costs."""

    LOST = "lost"
    TIMED_OUT = "timed_out"
    CRASHED = "crashed"
    READ_FAILED = "read_failed"
    ACCESS_DENIED = "access_denied"
    DRIVER_NOT_BOUND = "driver_not_bound"
    UNAVAILABLE = "unavailable"
    RESET_REQUIRED = "reset_required"
    REBOOT_REQUIRED = "reboot_required"
    RECOVERY_ADVISED = "recovery_advised"
    REMAP_FAILED = "remap_failed"
    REMAP_PENDING = "remap_pending"
    ECC_UNCORRECTED = "ecc_uncorrected"
    RAS_UNCORRECTED = "ras_uncorrected"
    RETIREMENT_FAILED = "retirement_failed"
    EXCLUSIVE_PROCESS = "exclusive_process"
    EXCLUSIVE_IN_USE = "exclusive_in_use"
    SRAM_WORN = "sram_worn"
    MEMORY_UNREPAIRABLE = "memory_unrepairable"
    REPAIR_PENDING = "repair_pending"
    COMPUTE_PROHIBITED = "compute_prohibited"
    CONFIDENTIAL_NOT_READY = "confidential_not_ready"
    UNLICENSED = "unlicensed"
    VGPU_HOST = "vgpu_host"
    FABRIC_NOT_READY = "fabric_not_ready"
    FABRIC_DEGRADED = "fabric_degraded"
    THERMAL_SLOWDOWN = "thermal_slowdown"
    POWER_BRAKE = "power_brake"
    HARDWARE_SLOWDOWN = "hardware_slowdown"
    PCIE_NARROW = "pcie_narrow"
    PCIE_SLOW = "pcie_slow"
    LINK_DOWN = "link_down"
    LEFTOVER_MEMORY = "leftover_memory"
    PERMISSION_LIMITED = "permission_limited"
    PROCESSES_HIDDEN = "processes_hidden"
    NO_DEVICE_FILE = "no_device_file"
    BUS_ONLY = "bus_only"
    ASLEEP = "asleep"


@dataclass(frozen=True)
class Condition:
    """A finding, with the vendor's own words for it."""

    finding: Finding
    detail: str = ""


@dataclass(frozen=True)
class Partition:
    """Which part of its card a device is."""

    # How the card is split: `mig`, `sgpu`, `xcp`, `die` or `core`. Lower-case letters only.
    kind: str
    number: int
    # Where a part is split again, as a MIG GPU instance is. Such parts share its memory.
    subnumber: int | None = None
    # For a fraction of a card, what its type adds to the card's type: `MIG-1g.10gb`.
    profile: str | None = None

    @property
    def name(self) -> str:
        """What the partition's id adds to the card's id: `mig1.0`."""
        return f"{self.kind}{self.number}" + (
            "" if self.subnumber is None else f".{self.subnumber}"
        )

    @classmethod
    def named(cls, name: str, profile: str | None = None) -> Self | None:
        """The reverse of `name`, for where only that was kept: stored state and metric labels."""
        if not (found := re.fullmatch(r"([a-z]+)([0-9]+)(?:\.([0-9]+))?", name)):
            return None
        return cls(found[1], int(found[2]), int(found[3]) if found[3] else None, profile)


@dataclass(frozen=True)
class Identity:
    """What identifies a device. Any part may be unknown."""

    uuid: str | None = None
    pci_address: str | None = None
    product: str | None = None
    index: int | None = None
    minor: int | None = None
    # Its place on the baseboard, by which a MetaX mask may name it.
    socket_id: int | None = None
    compute_capability: str | None = None
    device_files: tuple[str, ...] = ()
    # None for a card.
    partition: Partition | None = None
    # What a vendor's ticket asks for. `slot` is the card's own word for its place on a baseboard.
    serial: str | None = None
    part_number: str | None = None
    firmware_version: str | None = None
    slot: str | None = None
    inforom_version: str | None = None

    def contradicts(self, other: "Identity | None") -> bool:
        """Whether the two are surely different devices."""
        pairs = [(self.uuid, other.uuid), (self.pci_address, other.pci_address)] if other else []
        return any(ours and theirs and ours != theirs for ours, theirs in pairs)


@dataclass(frozen=True)
class Process:
    """A process that uses a device. `workload_kind` is `slurm`, `pod` or `container`."""

    pid: int
    memory_bytes: int | None = None
    command: str | None = None
    user: str | None = None
    workload_kind: str | None = None
    workload: str | None = None
    # For a pod, whose `workload` is its UID: the names that Kubernetes shows.
    namespace: str | None = None
    pod: str | None = None
    container: str | None = None


@dataclass(frozen=True)
class DeviceReport:
    """One reading of one card, or of one of its partitions."""

    identity: Identity
    # Keyed by the names in `READINGS`. The daemon drops a value that cannot be true.
    readings: Mapping[str, Any] = field(default_factory=dict)
    conditions: tuple[Condition, ...] = ()
    # Findings that could not be evaluated this time. If such a finding was made earlier, it stands.
    unchecked: tuple[Finding, ...] = ()
    throttle_reasons: tuple[str, ...] | None = None
    # None for a whole card; empty for a card that is set to be split and has no partition yet.
    partitions: "tuple[DeviceReport, ...] | None" = None
    # The links that are down on a board where each card is wired alike; None on any other card.
    idle_links: tuple[int, ...] | None = None
    link_peers: tuple[str, ...] = ()
    fabric_clique: str | None = None
    # None if the processes were not asked for, or cannot be listed.
    processes: tuple[Process, ...] | None = None
    unreadable_fields: int = 0
    # What limits the probe, rather than this device: a query that needs root, for example.
    notes: tuple[str, ...] = ()
    # Whether any process is on the device, whatever `Options.processes` says. None if unknown.
    in_use: bool | None = None
    # Some cards of this board may have fewer links by design, so the majority sets the norm.
    links_may_differ: bool = False

    def parts(self) -> "dict[Partition, DeviceReport]":
        """The reports of its partitions, by partition."""
        return {p: part for part in self.partitions or () if (p := part.identity.partition)}


@dataclass(frozen=True)
class Listing:
    """What a library says before any device is touched."""

    # One name for each device, of the probe's choosing. If the tuple changes at all, the daemon
    # assumes that every slot may now hold another device.
    slots: tuple[str, ...]
    driver_version: str | None = None
    runtime_version: str | None = None
    library: str | None = None
    # Changes when the library or driver is replaced, which only a new process can follow.
    stamp: str = ""
    labels: Mapping[str, str] = field(default_factory=dict)
    resources: tuple[str, ...] = ()


@dataclass(frozen=True)
class DeviceEvent:
    """Something that a device announced between polls, such as `xid_79`."""

    identity: Identity
    code: str


class ProbeError(Exception):
    """The vendor's library as a whole cannot be used."""

    def __init__(self, state: ProbeState, message: str) -> None:
        super().__init__(message)
        self.state = state


class DeviceError(Exception):
    """One device cannot be read. Its handle must not be used again."""

    def __init__(self, finding: Finding, detail: str) -> None:
        super().__init__(detail)
        self.finding = finding
