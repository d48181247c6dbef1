"""NVIDIA GPUs. Only `probe` and the modules that it imports load NVML."""

import re
from collections.abc import Sequence

from nodetally_probes.api import Partition, Vendor
from nodetally_probes.api.pci import CONTROLLER_3D, VGA
from nodetally_probes.api.quirks import Containers, KnownDevice, PartitionRule, Quirks
from nodetally_probes.vendors.nvidia.doctor import FABRIC_MANAGER, diagnose
from nodetally_probes.vendors.nvidia.log import read_line
from nodetally_probes.vendors.nvidia.names import nvidia_type
from nodetally_probes.vendors.nvidia.reset import RESET_TOOL

# By NVIDIA's MIG user guide.
_FIRST_DRIVER_WITH_SEVERAL = 570
_MOST_INSTANCES = 64
_MIG_RULE = (
    f"CUDA gives a process one MIG instance; from driver {_FIRST_DRIVER_WITH_SEVERAL} on, "
    f"one compute instance of each GPU instance, and {_MOST_INSTANCES} at most"
)


def _usable_together(devices: Sequence[KnownDevice]) -> list[str]:
    """Leaves out the MIG instances that CUDA would drop beside earlier ones."""
    kept = []
    gpu_instances: set[tuple[str | None, int | None]] = set()
    for device in devices:
        if (part := device.partition) and part.kind == "mig":
            # An instance without both of its numbers may share a GPU instance with
            # any other on its card.
            gpu_instance = device.parent, None if part.subnumber is None else part.number
            if gpu_instance in gpu_instances or len(gpu_instances) >= _most_instances(device):
                continue
            gpu_instances.add(gpu_instance)
        kept.append(device.id)
    return kept


def _most_instances(device: KnownDevice) -> int:
    branch = (device.driver_version or "").partition(".")[0]
    several = branch.isdecimal() and int(branch) >= _FIRST_DRIVER_WITH_SEVERAL
    return _MOST_INSTANCES if several else 1


def _mig_entry(entry: str) -> tuple[str, Partition] | None:
    """Drivers before 470 name an instance by its card's UUID and two numbers."""
    found = re.fullmatch(r"MIG-(GPU-.+)/([0-9]{1,9})/([0-9]{1,9})", entry)
    return (found[1], Partition("mig", int(found[2]), int(found[3]))) if found else None


def _aliases(type: str, memory_bytes: int | None) -> tuple[str, ...]:
    """Ray has names for the two sizes of A100, and never detects them."""
    gibibytes = round((memory_bytes or 0) / 2**30 / 10) * 10
    return (f"A100-{gibibytes}G",) if type == "A100" and gibibytes in (40, 80) else ()


def _remedy(code: str, product: str) -> str | None:
    """In a rack of NVLink switch trays, Fabric Manager does not run on the hosts."""
    if code == "fabric_not_ready" and re.search(r"\b(?:GB|VR)[0-9]{3}\b", product):
        return "Check the NVLink switch trays of the rack, where Fabric Manager runs."
    return None


def _absolute_path(value: object) -> str:
    if not isinstance(value, str) or not value.startswith("/") or "\0" in value:
        raise ValueError(f"{value!r} is not a path that begins with /")
    return value


VENDOR = Vendor(
    name="nvidia",
    resource="GPU",
    pci_vendor=0x10DE,
    classes=(VGA, CONTROLLER_3D),
    drivers=("nvidia",),
    device_nodes=("nvidiactl", "nvidia[0-9]*"),
    type_of=nvidia_type,
    visibility_variables=("CUDA_VISIBLE_DEVICES",),
    reads_uuids=True,
    divisible=True,
    settings={"driver_root": _absolute_path},
    has_library=True,
    probe=f"{__name__}.probe:opened",
    quirks=Quirks(
        read_log=read_line,
        service=FABRIC_MANAGER,
        log_starts=("NVRM: ", "nvidia-nvswitch", "nvidia-nvlink: ", "nvidia-uvm: "),
        reports_recovery=True,
        raises_xids=True,
        reset_tool=RESET_TOOL,
        remedy=_remedy,
        self_test=f"{__name__}.cuda:self_test",
        diagnose=diagnose,
        read_snapshot=f"{__name__}.smi_calls:read_snapshot",
        aliases=_aliases,
        partition_entry=_mig_entry,
        partition_rule=PartitionRule(_MIG_RULE, _usable_together),
        label_prefix="nvidia.com/",
        containers=Containers(
            cdi_kind="nvidia.com/gpu",
            # Not all of nvidia.com/: its network cards are offered there too.
            plugin_resources=("nvidia.com/gpu*", "nvidia.com/mig-*"),
            dra_drivers=("gpu.nvidia.com",),
            control_files=("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools"),
            runtime_variable="NVIDIA_VISIBLE_DEVICES",
            operators_kind="management.nvidia.com/gpu",
            cdi_command="nvidia-ctk cdi generate",
        ),
        index_order={"CUDA_DEVICE_ORDER": "PCI_BUS_ID"},
        slurm_flags="nvidia_gpu_env",
        splitting_cuts_links=True,
        platform_signs=(("etc/nv_tegra_release", ""), ("sys/devices/soc0/family", "tegra")),
    ),
)
