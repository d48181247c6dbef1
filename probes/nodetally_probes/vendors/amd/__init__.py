"""AMD GPUs."""

from nodetally_probes.api import Model, Vendor
from nodetally_probes.api.pci import ACCELERATOR, DISPLAY_CLASSES
from nodetally_probes.api.quirks import Containers, Quirks
from nodetally_probes.api.resets import Reset, ResetTool
from nodetally_probes.api.vendor import models_named
from nodetally_probes.vendors.amd.log import read_line

# The graphics of the Ryzen AI Max, which is bought for computing, unlike other CPUs' graphics.
STRIX_HALO = 0x1586
# amdgpu only ever adds to its totals of errors.
_REMEDIES = dict.fromkeys(
    ("ecc_uncorrected", "ras_uncorrected"),
    "Once all jobs on the node have ended, reload amdgpu or reboot. A reset clears no count.",
)

VENDOR = Vendor(
    name="amd",
    resource="GPU",
    pci_vendor=0x1002,
    classes=(*DISPLAY_CLASSES, ACCELERATOR),
    # Nothing marks a CPU's graphics but its id, which lies outside the discrete cards' range.
    id_ranges=(range(0x6600, 0x7600),),
    # Virtual functions go by their card's name.
    models=models_named(
        "AMD Instinct ",
        {
            "MI50": "66a1",
            "MI100": "738c 738e",
            "MI210": "740f 7410",
            "MI250X": "7408",
            "MI250X-MI250": "740c",
            "MI300A": "74a0",
            "MI300X OAM": "74a1 74b5",
            "MI300X HF": "74a9 74bd",
            "MI308X OAM": "74a2 74b6",
            "MI308X HF": "74a8 74bc",
            "MI325X OAM": "74a5 74b9",
            "MI350X OAM": "75a0 75b0",
            "MI350P": "75a8 75b8",
            "MI355X OAM": "75a3 75b3",
        },
    )
    | models_named("AMD Radeon ", {"R9 200 HD 7900": "6798", "HD 7900": "6799"})
    | {STRIX_HALO: Model("AMD Strix Halo")},
    drivers=("amdgpu",),
    device_nodes=("kfd", "dri/renderD*"),
    type_of=lambda product: "-".join(product.split()),
    visibility_variables=("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"),
    divisible=True,
    probe=f"{__name__}.probe:opened",
    quirks=Quirks(
        read_log=read_line,
        # amdgpu resets all cards of an XGMI hive together.
        reset_tool=ResetTool(
            (Reset(("amd-smi", "reset", "--gpureset", "--gpu", "{address}"), is_shared=True),)
        ),
        remedy=lambda code, product: _REMEDIES.get(code),
        masks_nest=True,
        fallback_variable="CUDA_VISIBLE_DEVICES",
        ignores_repeats=True,
        ray_rank=2,
        slurm_flags="amd_gpu_env",
        containers=Containers(
            cdi_kind="amd.com/gpu",
            # The plugin can name partitions by their modes, as in amd.com/cpx_nps4.
            plugin_resources=("amd.com/gpu*", "amd.com/?px_nps*"),
            dra_drivers=("gpu.amd.com",),
            control_files=("/dev/kfd",),
            card_link="/dev/dri/by-path/pci-{}-card",
        ),
    ),
)
