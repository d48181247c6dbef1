"""Where a host keeps NVIDIA's driver, for a container into which no runtime has mounted it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from nodetally_probes.linux.sysfs import read_text

LIBRARY = "libnvidia-ml.so.1"
DEVICE_FILES = ("nvidia*", "nvidia-caps/*")
# The GPU Operator's validator writes this file, and removes it as it stops, so it is only a hint.
_OPERATORS_NOTE = "run/nvidia/validations/driver-ready"
# The Operator's driver container comes before the host, where a library may have been left behind.
# GKE's root and the two of Talos follow.
_ROOTS = (
    "/run/nvidia/driver",
    "/",
    "/home/kubernetes/bin/nvidia",
    "/usr/local/glibc",
    "/usr/local",
)
_FOLDERS = (
    *("usr/lib/*-linux-gnu", "usr/lib/*-linux-gnu/nvidia/current", "usr/lib64", "usr/lib"),
    # Bottlerocket's.
    *("usr/lib/nvidia/tesla", "usr/lib/nvidia"),
    *("lib64", "lib"),
)


class Installation(NamedTuple):
    """One copy of NVML, and the root of the driver that it belongs to."""

    library: Path
    root: Path


def installations(host_root: Path, driver_root: str | None) -> Iterator[Installation]:
    """The copies of NVML below `driver_root`, or else below every known driver root."""
    note = read_text(host_root / _OPERATORS_NOTE) or ""
    noted = re.findall(r"^NVIDIA_DRIVER_ROOT=(/.*)", note, re.MULTILINE)
    for name in [driver_root] if driver_root else dict.fromkeys((*noted, *_ROOTS)):
        root = host_root / name.lstrip("/")
        for folder in _FOLDERS:
            for library in sorted(root.glob(f"{folder}/{LIBRARY}")):
                yield Installation(library, root)
