"""What keeps jobs off a node or a GPU, worded for a drain's reason: the cause comes first."""

from collections.abc import Iterable, Iterator

from nodetally.api import Device, Health, Node, Occupancy, Verdict, Workload
from nodetally.schedulers.slurm.gres import Gres
from nodetally.text import listed
from nodetally.verdicts import failed_probes, gaps, gravest_first, is_hidden


def is_barred(device: Device) -> bool:
    """Whether a device must get no job. A hold such as a mask's alone does not bar it."""
    is_out = device.in_capacity and device.verdict.is_out and not is_hidden(device)
    return is_out or device.has_reason("excluded")


def barred(node: Node, gres: Gres) -> list[Device]:
    """The barred devices, gravest first. An excluded card counts only if Slurm lists it."""
    devices = (d for d in node.devices if d.in_capacity or d in gres.devices)
    return gravest_first(filter(is_barred, devices))


def why_out(node: Node, gres: Gres) -> str:
    """Why the node or some of its devices must get no job; empty if nothing is out."""
    return listed([*_of_node(node)] or [*map(of_device, barred(node, gres))])


def is_of_single_gpus(node: Node, gres: Gres) -> bool:
    """Whether each cause is one GPU's own, so that the other GPUs could keep working."""
    return not any(_of_node(node)) and all(
        device.resource == "GPU"
        and (device.own_fault or device.verdict is Verdict.HELD or device.has_reason("excluded"))
        for device in barred(node, gres)
    )


def doubts(node: Node) -> list[str]:
    """What is unknown now. No drain is lifted while anything is."""
    unknown = (d for d in node.devices if d.in_capacity and d.verdict is Verdict.UNKNOWN)
    return gaps(node) or [f"{device.id} is unknown" for device in unknown]


def of_device(device: Device) -> str:
    """`xid_79 on 0000:18:00.0`."""
    if device.has_reason("excluded"):
        return f"excluded {device.id} is in gres.conf"
    cordon = next((reason for reason in device.reasons if reason.code == "cordoned"), None)
    if cordon and device.verdict is Verdict.HELD:
        return f"cordoned {device.id}{cordon.message.removeprefix('Cordoned')}"
    return f"{device.reasons[0].code} on {device.id}"


def of_unclean(devices: Iterable[Device], last_job: Workload | None) -> str:
    """What is left on these devices. `last_job` is blamed where no owner is known."""
    causes = []
    for device in devices:
        known = [Workload.of(p) for p in device.processes or () if p.user or p.workload]
        owners = dict.fromkeys(map(_owner, known or filter(None, [last_job])))
        by = f" by {', '.join(owners)}" if owners else ""
        if device.occupancy is Occupancy.IN_USE:
            pids = [f"pid {process.pid}" for process in device.processes or ()][:1]
            causes.append(": ".join([f"process left on {device.id}{by}", *pids]))
        else:
            used = (device.readings.get("memory_used_bytes") or 0) / 2**30
            causes.append(f"leftover_memory on {device.id}{by}: {used:.1f} GiB")
    return listed(causes)


def _of_node(node: Node) -> Iterator[str]:
    if node.health is Health.UNHEALTHY:
        yield f"{node.reasons[0].code}: {node.reasons[0].message}"
    yield from (f"{probe.state} of the {probe.name} driver" for probe in failed_probes(node))
    if node.resources.cordoned:
        yield ": ".join(filter(None, ("node cordoned", node.cordon_reason)))
    if any(device.in_capacity and device.has_reason("paused") for device in node.devices):
        yield "paused for maintenance"


def _owner(workload: Workload) -> str:
    if workload.id is None:
        return f"user {workload.user}"
    kind = "job" if workload.kind == "slurm" else workload.kind
    return f"{kind} {workload.id}" + (f" of {workload.user}" if workload.user else "")
