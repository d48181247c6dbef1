"""An NVIDIA GPU's readings, in base units. Only calls that neither block nor raise idle power."""

from typing import Any, NamedTuple

from nodetally_probes.api import Process
from nodetally_probes.linux.native import scaled
from nodetally_probes.linux.pcie import Link
from nodetally_probes.vendors.nvidia.gpu import Gpu
from nodetally_probes.vendors.nvidia.rotation import FIXED, SLOW

_MEMORY_V2 = 0x02000028
# A generous bound on the share of memory that a driver keeps, as for ECC or in a virtual GPU.
_MOST_RESERVE = 0.2
FIELDS = (82, 83, 94, 185, 189, 190)
_MEMORY_TEMPERATURE, _ENERGY, _PCIE_REPLAYS, _MEAN_POWER, _DEFAULT_LIMIT, _POWER_LIMIT = FIELDS
_SM_CLOCK, _MEMORY_CLOCK = 1, 2
# The binding's unversioned names raise an error of another class where a driver lacks version 3.
_COMPUTE = (("GetComputeRunningProcesses_v3",), ("GetComputeRunningProcesses_v2",))
_GRAPHICS = (("GetGraphicsRunningProcesses_v3",), ("GetGraphicsRunningProcesses_v2",))
_MPS = (("GetMPSComputeRunningProcesses_v3",), ("GetMPSComputeRunningProcesses_v2",))


def memory(gpu: Gpu) -> dict[str, Any]:
    """Memory, as `nvidia-smi` shows it. The older call counts the driver's reserve as used."""
    if (info := gpu.first(("GetMemoryInfo", _MEMORY_V2), ("GetMemoryInfo",))) is None:
        return {}
    return {
        "memory_total_bytes": info.total,
        "memory_used_bytes": info.used,
        "memory_free_bytes": info.free,
        "memory_reserved_bytes": getattr(info, "reserved", None),
    }


def may_be_reserve(readings: dict[str, Any]) -> bool:
    """Whether the memory in use may be only the driver's own, which driver 470 counts as used."""
    used, total = readings.get("memory_used_bytes"), readings.get("memory_total_bytes")
    is_mixed = readings.get("memory_reserved_bytes") is None
    return bool(is_mixed and used and total and used <= _MOST_RESERVE * total)


def read(gpu: Gpu) -> dict[str, Any]:
    """Load, heat, power and the clock."""
    fields = gpu.fields(_MEMORY_TEMPERATURE, _PCIE_REPLAYS)
    rates = gpu.get("GetUtilizationRates")
    return {
        "utilization_ratio": None if rates is None else rates.gpu / 100,
        "memory_utilization_ratio": None if rates is None else rates.memory / 100,
        "temperature_celsius": gpu.first(("GetTemperatureV", 0), ("GetTemperature", 0)),
        # Boards without the sensor answer 0.
        "memory_temperature_celsius": fields.get(_MEMORY_TEMPERATURE) or None,
        "power_watts": scaled(gpu.field(_MEAN_POWER, "GetPowerUsage"), over=1000),
        "energy_joules": scaled(gpu.field(_ENERGY, "GetTotalEnergyConsumption"), over=1000),
        "clock_hertz": scaled(gpu.get("GetClockInfo", _SM_CLOCK), times=10**6),
        "pcie_replays": fields.get(_PCIE_REPLAYS),
    }


def slow(gpu: Gpu, is_busy: bool, link: Link) -> dict[str, Any]:
    """The readings that change only when they are set, or as work begins and ends."""
    limits = gpu.fields(_POWER_LIMIT, _DEFAULT_LIMIT)
    limit = limits.get(_POWER_LIMIT) or gpu.periodic(
        SLOW, Gpu.first, ("GetEnforcedPowerLimit",), ("GetPowerManagementLimit",)
    )
    default = limits.get(_DEFAULT_LIMIT) or gpu.periodic(
        FIXED, Gpu.get, "GetPowerManagementDefaultLimit"
    )
    top = gpu.periodic(FIXED, Gpu.get, "GetMaxClockInfo", _SM_CLOCK)
    clock = gpu.periodic(SLOW, Gpu.get, "GetClockInfo", _MEMORY_CLOCK, basis=is_busy)
    best = gpu.periodic(FIXED, _best_generation, link)
    # An idle card's low generation must never be shown beside a load, where it is a fault.
    generation = gpu.periodic(
        SLOW,
        Gpu.get,
        "GetCurrPcieLinkGeneration",
        again=lambda now: is_busy and now != best,
        basis=is_busy,
    )
    return {
        "power_limit_watts": scaled(limit, over=1000),
        "power_limit_default_watts": scaled(default or None, over=1000),
        "clock_max_hertz": scaled(top or None, times=10**6),
        "memory_clock_hertz": scaled(clock, times=10**6),
        "persistence_mode": gpu.periodic(SLOW, Gpu.get, "GetPersistenceMode"),
        "pcie_link_generation": generation,
        "pcie_link_generation_max": best,
        "encoder_utilization_ratio": gpu.periodic(SLOW, _load, "GetEncoderUtilization", again=bool),
        "decoder_utilization_ratio": gpu.periodic(SLOW, _load, "GetDecoderUtilization", again=bool),
    }


def _best_generation(gpu: Gpu, link: Link) -> int | None:
    """NVML's figure may overlook a slower switch above the card."""
    return link.fastest(gpu.get("GetMaxPcieLinkGeneration"))


def _load(gpu: Gpu, query: str) -> float | None:
    percent, _ = gpu.get(query) or (None, None)
    return scaled(percent, over=100)


def processes(gpu: Gpu) -> tuple[Process, ...] | None:
    """The processes that compute on a GPU or a MIG instance."""
    found = gpu.first(*_COMPUTE)
    return None if found is None else tuple(Process(p.pid, p.usedGpuMemory) for p in found)


class Users(NamedTuple):
    """The users of a GPU or a MIG instance. A field is None if it is unknown."""

    computing: tuple[Process, ...] | None
    in_use: bool | None


def users(gpu: Gpu, listed: bool, used_bytes: int | None) -> Users:
    """Unless the processes are to be `listed`, a refusal is not worth a reason on the device."""
    denied, failures = set(gpu.denied), gpu.failures
    computing = processes(gpu)
    if computing is None:
        in_use = None
    # A process that comes or goes changes the memory in use.
    elif bool(computing) or gpu.periodic(SLOW, _has_other_users, again=bool, basis=used_bytes):
        in_use = True
    else:
        in_use = None if gpu.failures > failures else False
    if not listed or computing is not None:
        gpu.denied = denied
    return Users(computing, in_use)


def _has_other_users(gpu: Gpu) -> bool:
    return bool(gpu.first(*_GRAPHICS) or gpu.first(*_MPS))
