"""What CUDA needs of a host, and NVML does not."""

import os
from collections.abc import Iterator
from pathlib import Path

from nodetally_probes.api.observation import Observation
from nodetally_probes.api.quirks import Service
from nodetally_probes.linux import pci
from nodetally_probes.linux.sysfs import list_names, read_text
from nodetally_probes.vendors.nvidia import driver

_UVM_FILES = ("nvidia-uvm", "nvidia-uvm-tools")
# The NVSwitches beside V100s and A100s. From Hopper on, NVML reports the fabric's state.
_OLD_SWITCHES = (0x1AC2, 0x1AF1)
# The kernel keeps the first 15 characters of a process's name.
FABRIC_MANAGER = Service(
    "fabric_manager_down", "nv-fabricmanager"[:15], "nvidia-fabricmanager.service"
)


def diagnose(root: Path, container: bool) -> Iterator[Observation]:
    """The uvm device files, and Fabric Manager."""
    roots = (found.root for found in driver.installations(root, None))
    yield _uvm(next((each for each in roots if (each / "dev/nvidiactl").exists()), root))
    switches = [f for f in pci.functions(root, 0x10DE) if f.device in _OLD_SWITCHES]
    if any("vfio" not in (switch.driver or "") for switch in switches):
        yield _fabric_manager(root, container)


def _uvm(root: Path) -> Observation:
    subject, main = "nvidia uvm", root / "dev" / _UVM_FILES[0]
    if absent := [f"/dev/{name}" for name in _UVM_FILES if not (root / "dev" / name).exists()]:
        # Missing files are only a note, because the first CUDA program may create them.
        step = "If CUDA cannot start, as in a container, run `nvidia-modprobe -u -c 0` as root."
        return Observation("note", subject, f"there is no {' or '.join(absent)}", step)
    if not os.access(main, os.R_OK | os.W_OK):
        step = "CUDA needs it; check its permissions."
        return Observation("note", subject, "this user cannot open /dev/nvidia-uvm", step)
    return Observation("ok", subject, "/dev/nvidia-uvm and /dev/nvidia-uvm-tools are there")


def _fabric_manager(root: Path, container: bool) -> Observation:
    subject, pids = "nvidia fabric", list(filter(str.isdecimal, list_names(root / "proc")))
    if any(read_text(root / "proc" / pid / "comm") == FABRIC_MANAGER.process for pid in pids):
        return Observation("ok", subject, "Fabric Manager is running")
    if container or "1" not in pids:
        text = "the NVSwitches need Fabric Manager, and the host's processes cannot be seen"
        return Observation("note", subject, text, "Run `systemctl status nvidia-fabricmanager`.")
    text = "Fabric Manager is not running, so CUDA cannot start on this host's NVSwitches"
    step = "Start nvidia-fabricmanager, of the same version as the driver."
    return Observation("problem", subject, text, step)
