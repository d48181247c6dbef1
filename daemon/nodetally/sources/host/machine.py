"""Which machine and boot this is, and whether we are in a container."""

import hashlib
import re
from pathlib import Path

from nodetally.facts.host import Machine
from nodetally.sources.host import capacity
from nodetally_probes.linux.sysfs import exists, read_text

_ID_FILES = (
    "etc/machine-id",
    "sys/class/dmi/id/product_uuid",
    "sys/class/dmi/id/product_name",
    "sys/class/dmi/id/board_asset_tag",
)
_CONTAINER_FILES = (
    ".dockerenv",
    "run/.containerenv",
    "run/systemd/container",
    "run/secrets/kubernetes.io",
    "var/run/secrets/kubernetes.io",
    ".singularity.d",
)


def identify(root: Path) -> Machine:
    """Describe the machine below `root`."""
    return Machine(
        ids={
            Path(name).name: hashlib.sha256(f"nodetally {text}".encode()).hexdigest()[:16]
            for name in _ID_FILES
            if (text := read_text(root / name))
        },
        boot_id=read_text(root / "proc/sys/kernel/random/boot_id"),
        cpus=capacity.host_cpus(root),
        memory_bytes=capacity.host_memory(root),
    )


def in_container(root: Path) -> bool:
    """Whether `root` is a container's, whose sysfs shows cards that it was not given."""
    if any(exists(root / name) for name in _CONTAINER_FILES):
        return True
    if re.search(r"docker|kubepods|libpod|containerd|lxc", read_text(root / "proc/1/cgroup") or ""):
        return True
    variables = (read_text(root / "proc/1/environ") or "").split("\0")
    signs = ("container=", "KUBERNETES_SERVICE_HOST=", "NVIDIA_VISIBLE_DEVICES=")
    return any(variable.startswith(signs) for variable in variables)
