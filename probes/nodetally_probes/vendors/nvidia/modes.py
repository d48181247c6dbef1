"""The modes in which a sound NVIDIA GPU refuses CUDA, cannot be shared, or is held back."""

import re

from nodetally_probes.api import Finding
from nodetally_probes.vendors.nvidia import sensors
from nodetally_probes.vendors.nvidia.checks import Inspection, found
from nodetally_probes.vendors.nvidia.gpu import Gpu, optional
from nodetally_probes.vendors.nvidia.rotation import FIXED, SLOW

_EXCLUSIVE_THREAD, _PROHIBITED, _EXCLUSIVE_PROCESS = 1, 2, 3
_PASS_THROUGH, _VGPU_GUEST, _VGPU_HOST, _VSGA_HOST = 1, 2, 3, 4
_BESIDE_GRACE = r"\b(?:GH200|GB10|GB[23]00)\b"


def is_guest(gpu: Gpu) -> bool:
    """Whether the GPU is seen from inside a virtual machine."""
    return _virtualization(gpu) in (_PASS_THROUGH, _VGPU_GUEST)


def shares_memory_with_cpu(gpu: Gpu, product: str | None) -> bool:
    """Whether the GPU talks to its CPU over C2C, as Grace's do."""
    c2c = gpu.periodic(FIXED, Gpu.get, "GetC2cModeInfoV1")
    # Drivers before 550 lack the query.
    return bool(c2c.isC2cEnabled == 1 if c2c else re.search(_BESIDE_GRACE, product or ""))


def holds_memory_for_others(gpu: Gpu, product: str | None) -> bool:
    """Whether memory in use may be a guest's, or the host's page cache, and so no leftover."""
    return _virtualization(gpu) in (_VGPU_HOST, _VSGA_HOST) or shares_memory_with_cpu(gpu, product)


def is_licensed(gpu: Gpu) -> int | None:
    """None for a GPU that needs no licence."""
    if _virtualization(gpu) != _VGPU_GUEST:
        return None
    unlicensed = gpu.periodic(SLOW, _is_unlicensed, again=bool)
    return None if unlicensed is None else int(not unlicensed)


def of_card(gpu: Gpu) -> list[Inspection]:
    """What holds for a card, split or not."""
    mode = _virtualization(gpu)
    unlicensed = gpu.periodic(SLOW, _is_unlicensed, again=bool) if is_guest(gpu) else False
    return [
        found(Finding.VGPU_HOST, None if mode is None else mode in (_VGPU_HOST, _VSGA_HOST)),
        found(Finding.UNLICENSED, None if mode is None else unlicensed),
        found(Finding.CONFIDENTIAL_NOT_READY, gpu.periodic(SLOW, _awaits_attestation, again=bool)),
    ]


def compute_mode(gpu: Gpu, users: sensors.Users) -> list[Inspection]:
    """Who may open a whole card or a MIG instance."""
    mode = gpu.periodic(SLOW, Gpu.get, "GetComputeMode", again=bool)
    exclusive = None if mode is None else mode in (_EXCLUSIVE_THREAD, _EXCLUSIVE_PROCESS)
    # Being in use ends with the job, so it is never left unchecked, which would make it stand.
    in_use = bool(exclusive and users.computing)
    return [
        found(Finding.COMPUTE_PROHIBITED, None if mode is None else mode == _PROHIBITED),
        found(Finding.EXCLUSIVE_PROCESS, exclusive),
        found(Finding.EXCLUSIVE_IN_USE, in_use),
    ]


def _virtualization(gpu: Gpu) -> int | None:
    mode: int | None = gpu.periodic(FIXED, Gpu.get, "GetVirtualizationMode")
    return mode


def _is_unlicensed(gpu: Gpu) -> bool | None:
    if (info := gpu.get("GetGridLicensableFeatures")) is None:
        return None
    count = info.licensableFeaturesCount if info.isGridLicenseSupported else 0
    features = info.gridLicensableFeatures[:count]
    return any(f.featureEnabled for f in features) and not any(f.featureState for f in features)


def _awaits_attestation(_: Gpu) -> bool | None:
    if (state := optional("nvmlSystemGetConfComputeState")) is None:
        return None
    # With confidential computing off, the ready state reads 0 and means nothing.
    ready = optional("nvmlSystemGetConfComputeGpusReadyState") if state.ccFeature == 1 else 1
    return None if ready is None else not ready
