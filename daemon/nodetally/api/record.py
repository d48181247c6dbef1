"""What has happened on the node, and who did it."""

from dataclasses import dataclass
from typing import Self

from nodetally_probes.api import Process


@dataclass(frozen=True, order=True)
class Pod:
    """A container to which the kubelet has given a device, whether or not it uses it."""

    namespace: str
    name: str
    container: str


@dataclass(frozen=True)
class Workload:
    """A job, a pod or a container; or else a user's processes."""

    # `slurm`, `pod`, `container`, `user` or `unknown`; `other` for several that are counted as one.
    kind: str
    # A job's id, a pod's UID or a container's id.
    id: str | None = None
    user: str | None = None
    namespace: str | None = None
    pod: str | None = None

    @classmethod
    def of(cls, process: Process) -> Self:
        """The workload that a process belongs to."""
        kind = process.workload_kind or ("user" if process.user else "unknown")
        return cls(kind, process.workload, process.user, process.namespace, process.pod)


# The most workloads that are told apart on one device, since each makes several metric series.
MAX_WORKLOADS = 16
OTHER = Workload("other")


@dataclass(frozen=True)
class Usage:
    """What a workload has used of one device. Workloads that share a device split its totals."""

    workload: Workload
    held_seconds: float = 0
    # Each is None while the device has no reading for it.
    busy_seconds: float | None = None
    memory_byte_seconds: float | None = None
    energy_joules: float | None = None


@dataclass(frozen=True)
class Cordon:
    """An operator's order that is in force. Times are in RFC 3339."""

    # None for the whole node.
    device: str | None
    reason: str = ""
    owner: str | None = None
    by: str | None = None
    since: str | None = None
    until: str | None = None


@dataclass(frozen=True)
class Event:
    """A change of state. `subject` is a device's id, a probe's name or the node's."""

    time: str
    kind: str
    subject: str
    state: str
    message: str
    codes: tuple[str, ...] = ()
    # Which card it was, since another may take its id.
    uuid: str | None = None
    serial: str | None = None
    # The workloads on the device when it failed, if `processes` is set.
    workloads: tuple[Workload, ...] = ()
    # The user behind an operator's act.
    by: str | None = None
    # For a slowdown, or a time with the daemon down: how long it lasted from `time` on.
    seconds: float | None = None
