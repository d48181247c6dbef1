"""Which machine and boot this is, and whether we are in a container."""

import hashlib
import os
import re
from dataclasses import dataclass
from pathlib import Path

from nodetally.host import capacity
from nodetally_probes.sysfs import read_text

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
# Kernel updates and firmware move MemTotal a little; resizing a VM moves it a lot.
_MEMORY_TOLERANCE = 0.1


@dataclass(frozen=True)
class Machine:
    """Enough to tell whether stored state is about this machine. It is stored with that state."""

    # Digests by file name, as systemd asks that the machine id not be passed around.
    ids: dict[str, str]
    boot_id: str | None
    cpus: int | None
    memory_bytes: int | None

    def is_same(self, other: "Machine") -> bool:
        """False for a clone, and for a VM that came back in another size."""
        # Some ids are for root alone, so only those that both sides could read are compared.
        if any(other.ids.get(name, digest) != digest for name, digest in self.ids.items()):
            return False
        if self.boot_id is not None and self.boot_id == other.boot_id:
            return True
        ours, theirs = self.memory_bytes or 0, other.memory_bytes or 0
        return self.cpus == other.cpus and abs(ours - theirs) <= _MEMORY_TOLERANCE * ours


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
    if any(os.path.exists(root / name) for name in _CONTAINER_FILES):
        return True
    if re.search(r"docker|kubepods|libpod|containerd|lxc", read_text(root / "proc/1/cgroup") or ""):
        return True
    variables = (read_text(root / "proc/1/environ") or "").split("\0")
    signs = ("container=", "KUBERNETES_SERVICE_HOST=", "NVIDIA_VISIBLE_DEVICES=")
    return any(variable.startswith(signs) for variable in variables)
