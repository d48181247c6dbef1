"""MetaX GPUs."""

from nodetally_probes.api import Vendor
from nodetally_probes.api.pci import ACCELERATOR, DISPLAY_CLASSES
from nodetally_probes.api.quirks import Containers, Quirks
from nodetally_probes.api.resets import Reset, ResetTool
from nodetally_probes.vendors.metax.log import read_line


def _path(value: object) -> str:
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise ValueError(f"{value!r} is not a path")
    return value


VENDOR = Vendor(
    name="metax",
    resource="GPU",
    pci_vendor=0x9999,
    classes=(*DISPLAY_CLASSES, ACCELERATOR),
    device_nodes=("mxcd", "dri/renderD*"),
    visibility_variables=("MACA_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    divisible=True,
    settings={"library": _path, "pymxsml": _path},
    has_library=True,
    probe=f"{__name__}.probe:opened",
    quirks=Quirks(
        read_log=read_line,
        # mx-smi also resets the cards that are linked to the chosen card.
        reset_tool=ResetTool((Reset(("mx-smi", "-r", "-i", "{address}"), is_shared=True),)),
        unset_for_ray=("MACA_VISIBLE_DEVICES",),
        index_order={"MACA_DEVICE_ORDER": "PCI_BUS_ID"},
        slurm_flags="nvidia_gpu_env",
        containers=Containers(
            cdi_kind="metax-tech.com/gpu",
            plugin_resources=("metax-tech.com/*gpu*",),
            dra_drivers=("*gpu*.metax-tech.com",),
            control_files=("/dev/mxcd", "/dev/mxnd", "/dev/mxgd"),
            card_link="/dev/dri/by-path/pci-{}-card",
        ),
    ),
)
