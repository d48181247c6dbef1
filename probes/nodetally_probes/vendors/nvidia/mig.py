"""The MIG instances of an NVIDIA GPU. Handles go stale on reconfiguration, so none is kept."""

from dataclasses import replace
from pathlib import Path

from nodetally_probes.api import DeviceError, DeviceReport, Finding, Identity, Options, Partition
from nodetally_probes.linux.sysfs import read_text
from nodetally_probes.vendors.nvidia import checks, modes, sensors
from nodetally_probes.vendors.nvidia.gpu import Gpu
from nodetally_probes.vendors.nvidia.profiling import Profiler
from nodetally_probes.vendors.nvidia.rotation import FIXED

_MAX_SLOTS = 64


def instances(gpu: Gpu, card: Identity, options: Options) -> tuple[DeviceReport, ...] | None:
    """Every instance that can be seen; None if MIG is off."""
    mode = gpu.mig_mode
    # Without the mode, instances still prove that the card is split.
    in_doubt = gpu.has_failed("GetMigMode")
    if not in_doubt and mode != 1:
        return None
    found = []
    # This is the number of slots, and any of them may be empty.
    for slot in range(min(gpu.get("GetMaxMigDeviceCount") or 0, _MAX_SLOTS)):
        if (handle := gpu.get("GetMigDeviceHandleByIndex", slot)) is not None:
            instance = Gpu(handle)
            instance.rotation = gpu.rotation.of_part(slot, uuid := instance.text("GetUUID"))
            report = _read(instance, slot, uuid, card, options)
            gpu.errors += instance.errors
            gpu.denied |= instance.denied
            # An instance that was destroyed just now answers nothing.
            if report.identity.uuid or report.readings:
                found.append(report)
    listing = ("GetMaxMigDeviceCount", "GetMigDeviceHandleByIndex")
    if any(error.startswith(listing) for error in gpu.errors):
        raise DeviceError(Finding.READ_FAILED, "its MIG instances cannot be listed")
    return tuple(found) if found or not in_doubt else None


def profiled(gpu: Gpu, instance: DeviceReport, profiler: Profiler) -> DeviceReport:
    """The report with the performance counters of its GPU instance."""
    if (part := instance.identity.partition) is None or part.subnumber is None:
        return instance
    return replace(instance, readings={**instance.readings, **profiler.read(gpu, part.number)})


def _read(
    instance: Gpu, slot: int, uuid: str | None, card: Identity, options: Options
) -> DeviceReport:
    readings = sensors.memory(instance)
    size = readings.get("memory_total_bytes")
    gi, ci, name, profile = instance.periodic(FIXED, _describe, basis=size)
    number, subnumber = (slot, None) if gi is None else (gi, ci or 0)
    identity = Identity(
        uuid=uuid,
        product=name,
        compute_capability=card.compute_capability,
        device_files=_device_files(card, gi, ci, options.root),
        partition=Partition("mig", number, subnumber, f"MIG-{profile}" if profile else "MIG"),
    )
    users = sensors.users(instance, options.processes, readings.get("memory_used_bytes"))
    mode = modes.compute_mode(instance, users)
    return DeviceReport(
        identity,
        readings,
        checks.conditions(mode),
        checks.unchecked(mode),
        processes=users.computing if options.processes else None,
        in_use=users.in_use,
    )


def _describe(instance: Gpu) -> tuple[int | None, int | None, str | None, str]:
    """The ids of its GPU instance and its compute instance, its name and its profile."""
    name = instance.text("GetName")
    profile = (name or "").partition(" MIG ")[2].strip()
    if not profile and (attributes := instance.get("GetAttributes")) is not None:
        profile = f"{attributes.gpuInstanceSliceCount}g.{-(-attributes.memorySizeMB // 1024)}gb"
    return instance.get("GetGpuInstanceId"), instance.get("GetComputeInstanceId"), name, profile


def _device_files(card: Identity, gi: int | None, ci: int | None, root: Path) -> tuple[str, ...]:
    """The card's node and the two capability nodes that grant the instance, or none at all."""
    table = read_text(f"{root}/proc/driver/nvidia-caps/mig-minors") or ""
    minors = dict(line.partition(" ")[::2] for line in table.splitlines())
    keys = (f"gpu{card.minor}/gi{gi}/access", f"gpu{card.minor}/gi{gi}/ci{ci}/access")
    if not all(key in minors for key in keys):
        return ()
    return (*card.device_files, *(f"/dev/nvidia-caps/nvidia-cap{minors[key]}" for key in keys))
