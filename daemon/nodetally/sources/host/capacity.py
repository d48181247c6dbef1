"""CPUs and memory, of the host or of the container that we share with the workload.

The limits of the daemon's own systemd unit, and its affinity, never count.
"""

import re
from decimal import Decimal
from pathlib import Path

from nodetally_probes.linux.sysfs import list_names, read_int, read_text


def host_cpus(root: Path) -> int | None:
    """Online CPUs; None if nothing tells."""
    folder = f"{root}/sys/devices/system/cpu"
    return (
        _count_cpu_list(read_text(f"{folder}/online"))
        or len(re.findall(r"^processor\s*:", read_text(f"{root}/proc/cpuinfo") or "", re.MULTILINE))
        or sum(1 for name in list_names(folder) if re.fullmatch(r"cpu\d+", name))
        or None
    )


def host_memory(root: Path) -> int | None:
    """`MemTotal` in bytes; None if it cannot be read."""
    found = re.search(
        r"^MemTotal:\s*(\d+) kB", read_text(f"{root}/proc/meminfo") or "", re.MULTILINE
    )
    return int(found[1]) * 1024 if found else None


def cgroup_cpus(root: Path) -> list[Decimal]:
    """The CPU limits of our container and of the cgroups above it."""
    unified = _cgroups(root, "")
    cpusets = [f"{folder}/cpuset.cpus.effective" for folder in unified]
    for folder in _cgroups(root, "cpuset"):
        cpusets += [f"{folder}/cpuset.effective_cpus", f"{folder}/cpuset.cpus"]
    limits = [Decimal(count) for file in cpusets if (count := _count_cpu_list(read_text(file)))]
    quotas = [read_text(f"{folder}/cpu.max") or "" for folder in unified]
    for v1 in (*_cgroups(root, "cpu"), *_cgroups(root, "cpu,cpuacct")):
        quotas.append(" ".join(str(read_int(f"{v1}/cpu.cfs_{n}_us")) for n in ("quota", "period")))
    for quota in quotas:
        if found := re.fullmatch(r"([1-9]\d{0,17}) ([1-9]\d*)", quota):
            limits.append(round(Decimal(found[1]) / Decimal(found[2]), 6))
    return limits


def cgroup_memory(root: Path) -> list[int]:
    """The memory limits of our container and of the cgroups above it."""
    limits = [read_int(f"{folder}/memory.max") for folder in _cgroups(root, "")]
    for v1 in _cgroups(root, "memory"):
        stat = read_text(f"{v1}/memory.stat") or ""
        limits.append(read_int(f"{v1}/memory.limit_in_bytes"))
        limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE))
    # Version 1 writes "no limit" as nearly 2**63.
    return [limit for limit in limits if limit is not None and 0 < limit < 2**62]


def _cgroups(root: Path, hierarchy: str) -> list[str]:
    """The folders from a hierarchy's mount down to our container. Version 2's name is empty.

    Most containers have their own cgroup at the mount. A privileged container sees the host's
    cgroups there.
    """
    folders = [f"{root}/sys/fs/cgroup/{hierarchy}"]
    controller = hierarchy.partition(",")[0]
    membership = read_text(f"{root}/proc/self/cgroup") or ""
    for controllers, path in re.findall(r"^\d+:([^:]*):/(.+)$", membership, re.MULTILINE):
        names = path.split("/")
        # A path that climbs is outside our namespace, and so outside the mount.
        if controller not in controllers.split(",") or ".." in names:
            continue
        # A systemd service and its slices bound the daemon, and not the workload.
        if names[-1].endswith(".service"):
            names.pop()
            while names and names[-1].endswith(".slice"):
                names.pop()
        for name in names:
            folders.append(f"{folders[-1]}/{name}")
    return folders


def _count_cpu_list(text: str | None) -> int:
    """`0-3,8` is five."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text or ""):
        return 0
    spans = ([int(end) for end in span.split("-")] for span in (text or "").split(","))
    return sum(max(span[-1] - span[0] + 1, 0) for span in spans)
