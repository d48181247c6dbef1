"""Resetting a GPU with nvidia-smi, by its manual."""

import re
from pathlib import Path

from nodetally_probes.api.resets import Persistence, Reset, ResetTool
from nodetally_probes.linux.sysfs import read_text
from nodetally_probes.vendors.nvidia.doctor import FABRIC_MANAGER

_AMPERE = 8


def _needs_peers(capability: str | None, is_fabric_manager_down: bool) -> bool:
    """Ampere resets a linked GPU alone with Fabric Manager's help, and later ones without it."""
    major = int((capability or "0").partition(".")[0])
    return major < _AMPERE or (major == _AMPERE and is_fabric_manager_down)


def _device_file(root: Path, address: str) -> str | None:
    information = read_text(f"{root}/proc/driver/nvidia/gpus/{address}/information") or ""
    minor = re.search(r"^Device Minor:\s+([0-9]+)", information, re.MULTILINE)
    return f"/dev/nvidia{minor[1]}" if minor else None


RESET_TOOL = ResetTool(
    ways=(
        # Recovery action 6, as NVML and Xid 154 word it. Other cards may share that bus.
        Reset(("nvidia-smi", "-r", "bus", "-i", "{cards}"), True, r"bus reset|\) to 0x6\b"),
        # Without -i, this would reset every GPU of the host.
        Reset(("nvidia-smi", "--gpu-reset", "-i", "{cards}")),
    ),
    blocked=r"(?i)in use by another (?:client|process)|being used by one or more other processes",
    # A wrong argument, not supported, no permission, no such GPU, no driver, no library, and a
    # library that lacks the function.
    refusals=(2, 3, 4, 6, 9, 12, 13),
    persistence=Persistence(
        query=("nvidia-smi", "--query-gpu=persistence_mode", "--format=csv,noheader", "-i"),
        turn_off=("nvidia-smi", "-pm", "0", "-i"),
        turn_on=("nvidia-smi", "-pm", "1", "-i"),
    ),
    bystanders=("nvidia-persistenced"[:15], FABRIC_MANAGER.process),
    blocking_modules=("nvidia_drm",),
    device_file=_device_file,
    needs_peers=_needs_peers,
)
