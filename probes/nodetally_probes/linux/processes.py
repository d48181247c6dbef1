"""Whose process it is: the user, and the Slurm job, pod or container in its cgroup's path."""

import re
from dataclasses import replace
from pathlib import Path

from nodetally_probes.api import Condition, DeviceReport, Finding, Options, Process
from nodetally_probes.linux.sysfs import link_name, list_names, read_text

MAX_PROCESSES = 256
# The kernel gives the first namespace this number on every host.
HOSTS_NAMESPACE = "pid:[4026531836]"
# The first that matches wins: a job or a pod may hold containers.
_WORKLOADS = (
    ("slurm", re.compile(r"slurm.*?/job_(\w+)")),
    # From Slurm 26.05 on, a job's folder is named by its SLUID.
    ("slurm", re.compile(r"slurmstepd\.scope/(s[0-9A-Z]{13})\b")),
    ("pod", re.compile(r"pod([0-9a-f]{8}(?:[-_][0-9a-f]{4}){3}[-_][0-9a-f]{12}|[0-9a-f]{32})")),
    ("container", re.compile(r"[-/]([0-9a-f]{12})[0-9a-f]{52}\b")),
)


def sees_all_processes(options: Options) -> bool:
    """False in a process namespace of our own, where a driver may leave the others out."""
    namespace = link_name(options.root / "proc/self/ns/pid")
    return not options.container if namespace is None else namespace == HOSTS_NAMESPACE


def in_doubt(report: DeviceReport) -> DeviceReport:
    """The report, without its claim that no process is on the card or on a partition."""
    parts = report.partitions and tuple(map(in_doubt, report.partitions))
    return replace(report, partitions=parts, in_use=report.in_use or None)


def with_owners(report: DeviceReport, root: Path) -> DeviceReport:
    """The report, with what procfs knows of its processes and those of its partitions."""
    if report.partitions:
        parts = tuple(with_owners(part, root) for part in report.partitions)
        report = replace(report, partitions=parts)
    if not report.processes:
        return report
    largest = sorted(report.processes, key=lambda process: -(process.memory_bytes or 0))
    users = _user_names(root)
    processes = tuple(_describe(process, root, users) for process in largest[:MAX_PROCESSES])
    # One process with no owner may simply have ended. If none has one, /proc hides them.
    conditions = report.conditions
    if all(process.user is None for process in processes):
        conditions += (Condition(Finding.PROCESSES_HIDDEN),)
    return replace(report, processes=processes, conditions=conditions)


def _user_names(root: Path) -> dict[str, str]:
    """From the file alone, since a directory service could block or open a connection."""
    text = read_text(f"{root}/etc/passwd") or read_text("/etc/passwd") or ""
    return {uid: name for name, uid in re.findall(r"^([^:]+):[^:]*:(\d+):", text, re.MULTILINE)}


def _describe(process: Process, root: Path, users: dict[str, str]) -> Process:
    # Not `cmdline`: it may hold secrets, and reading it can block on the process.
    folder = f"{root}/proc/{process.pid}"
    uid = re.search(r"^Uid:\s+(\d+)", read_text(f"{folder}/status") or "", re.MULTILINE)
    process = replace(
        process,
        command=read_text(f"{folder}/comm"),
        user=users.get(uid[1], uid[1]) if uid else None,
    )
    cgroup = read_text(f"{folder}/cgroup") or ""
    for kind, pattern in _WORKLOADS:
        if found := pattern.search(cgroup):
            process = replace(process, workload_kind=kind, workload=found[1].replace("_", "-"))
            return _with_pod_names(process, cgroup, root) if kind == "pod" else process
    return process


def _with_pod_names(process: Process, cgroup: str, root: Path) -> Process:
    """The kubelet's log folders are named after pods, so no API server need be asked."""
    pods = f"{root}/var/log/pods"
    folder = next((name for name in list_names(pods) if name.endswith(f"_{process.workload}")), "")
    if folder.count("_") != 2:
        return process
    namespace, pod, _ = folder.split("_")
    containers = list_names(f"{pods}/{folder}")
    if len(containers) > 1 and (ids := re.findall(r"[0-9a-f]{64}", cgroup)):
        links = set(list_names(f"{root}/var/log/containers"))
        containers = [c for c in containers if f"{pod}_{namespace}_{c}-{ids[0]}.log" in links]
    container = containers[0] if len(containers) == 1 else None
    return replace(process, namespace=namespace, pod=pod, container=container)
