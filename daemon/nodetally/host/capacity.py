"""CPUs and memory, of the host or of the container that we share with the workload.

The daemon's own cgroup and affinity are never read: a unit's limits are not the host's.
Paths are strings, since pathlib interns each part, and in time that doubles Python's table of them.
"""

import re
from decimal import Decimal
from pathlib import Path

from nodetally_probes.sysfs import list_names, read_int, read_text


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
    """The CPU limits at the root of the cgroup mount, which in a container are its own."""
    mount = f"{root}/sys/fs/cgroup"
    cpusets = ("cpuset.cpus.effective", "cpuset/cpuset.effective_cpus", "cpuset/cpuset.cpus")
    counts = (_count_cpu_list(read_text(f"{mount}/{name}")) for name in cpusets)
    limits = [Decimal(count) for count in counts if count]
    quotas = [read_text(f"{mount}/cpu.max") or ""]
    for v1 in (f"{mount}/cpu", f"{mount}/cpu,cpuacct"):
        quotas.append(" ".join(str(read_int(f"{v1}/cpu.cfs_{n}_us")) for n in ("quota", "period")))
    for quota in quotas:
        if found := re.fullmatch(r"([1-9]\d{0,17}) ([1-9]\d*)", quota):
            limits.append(round(Decimal(found[1]) / Decimal(found[2]), 6))
    return limits


def cgroup_memory(root: Path) -> list[int]:
    """The memory limits at the root of the cgroup mount."""
    mount = f"{root}/sys/fs/cgroup"
    stat = read_text(f"{mount}/memory/memory.stat") or ""
    limits = [read_int(f"{mount}/memory.max"), read_int(f"{mount}/memory/memory.limit_in_bytes")]
    limits += map(int, re.findall(r"^hierarchical_memory_limit (\d+)$", stat, re.MULTILINE))
    # Version 1 writes "no limit" as nearly 2**63.
    return [limit for limit in limits if limit is not None and 0 < limit < 2**62]


def _count_cpu_list(text: str | None) -> int:
    """`0-3,8` is five."""
    if not re.fullmatch(r"\d+(-\d+)?(,\d+(-\d+)?)*", text or ""):
        return 0
    spans = ([int(end) for end in span.split("-")] for span in (text or "").split(","))
    return sum(max(span[-1] - span[0] + 1, 0) for span in spans)
