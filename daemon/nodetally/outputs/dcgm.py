"""The readings under dcgm-exporter's names, labels and units, so that its dashboards work."""

from collections.abc import Callable, Iterator

from nodetally.api import Device, Node
from nodetally.api.record import MAX_WORKLOADS
from nodetally.outputs.metrics import Row, Sample
from nodetally_probes.api import READINGS

# dcgm-exporter renamed `Hostname` in 2026, and dashboards with either spelling are in use.
_LABELS = (
    "gpu",
    "UUID",
    "pci_bus_id",
    "device",
    "modelName",
    "Hostname",
    "hostname",
    "DCGM_FI_DRIVER_VERSION",
    "GPU_I_PROFILE",
    "GPU_I_ID",
    "namespace",
    "pod",
    "container",
    "hpc_job",
)
_MIB = 2**-20


def _labelled(node: Node) -> Iterator[tuple[tuple[str | None, ...], Device]]:
    """Cards are numbered in one sequence for all vendors, since dashboards pick by `gpu` alone."""
    host, seen = node.resources.node, set()
    cards: dict[str, tuple[str | None, ...]] = {}
    for device in node.devices:
        if (part := device.partition) is None and device.is_within_reach:
            number = len(cards)
            cards[device.id] = (
                str(number),
                device.uuid,
                device.pci_address and device.pci_address.upper().zfill(16),
                f"{device.vendor}{number if device.minor is None else device.minor}",
                device.product,
                host,
                host,
                device.driver_version,
            )
            yield (*cards[device.id], None, None), device
        elif part and device.parent in cards:
            profile = (device.product or "").partition(" MIG ")[2]
            # Compute instances share their GPU instance's memory, which is reported once.
            instance = str(part.number) if part.kind == "mig" else part.name
            if (device.parent, instance) not in seen:
                seen.add((device.parent, instance))
                yield (*cards[device.parent], profile, instance), device


def _users(device: Device) -> list[tuple[str | None, ...]]:
    """As in dcgm-exporter, a device that is shared has its series once for each pod or job."""
    found: dict[tuple[str | None, ...], None] = dict.fromkeys(
        (p.namespace, p.pod, p.container, p.workload if p.workload_kind == "slurm" else None)
        for p in device.processes or ()
    )
    # The kubelet knows the container, which a process does not always give away.
    given = [(pod.namespace, pod.name, pod.container, None) for pod in device.pods]
    others = [user for user in found if any(user) and user[:2] not in {pod[:2] for pod in given}]
    return [*given, *others][:MAX_WORKLOADS] or [(None,) * 4]


def _row(name: str, help: str, value: Callable[[Device], float | None]) -> Row:
    def samples(node: Node) -> Iterator[Sample]:
        for labels, device in _labelled(node):
            if (found := value(device)) is not None:
                yield from (((*labels, *user), found) for user in _users(device))

    return Row(
        f"DCGM_FI_{name if name.startswith('PROF_') else f'DEV_{name}'}", help, _LABELS, samples
    )


def _profiled(name: str, reading: str) -> Row:
    help = next(known.help for known in READINGS if known.name == reading)
    return _row(f"PROF_{name}", help, lambda device: device.readings.get(reading))


def _scaled(name: str, help: str, reading: str, factor: float = 1) -> Row:
    def value(device: Device) -> float | None:
        found = device.readings.get(reading)
        if name.startswith("FB_") and device.has_reason("partitioned"):
            # The card's partitions report this memory, and sums must not count it twice.
            return None
        return None if found is None else round(found * factor, 3)

    return _row(name, help, value)


def _licence(device: Device) -> float | None:
    was_read = device.readings.get("memory_used_bytes") is not None and not device.partition
    return device.readings.get("licensed") or 0 if was_read else None


def _remap_failure(device: Device) -> bool | None:
    known = device.readings.get("remapped_uncorrected_rows") is not None
    return device.has_reason("remap_failed") if known else None


ROWS = (
    _scaled("GPU_UTIL", "Load, in percent.", "utilization_ratio", 100),
    _scaled("MEM_COPY_UTIL", "Memory load, in percent.", "memory_utilization_ratio", 100),
    _scaled("FB_TOTAL", "Memory, in MiB.", "memory_total_bytes", _MIB),
    _scaled("FB_USED", "Memory in use, in MiB.", "memory_used_bytes", _MIB),
    _scaled("FB_FREE", "Free memory, in MiB.", "memory_free_bytes", _MIB),
    _scaled("FB_RESERVED", "Memory that the driver keeps, in MiB.", "memory_reserved_bytes", _MIB),
    _scaled("GPU_TEMP", "Chip temperature, in Celsius.", "temperature_celsius"),
    _scaled("MEMORY_TEMP", "Memory temperature, in Celsius.", "memory_temperature_celsius"),
    _scaled("POWER_USAGE", "Power draw, in watts.", "power_watts"),
    _scaled("TOTAL_ENERGY_CONSUMPTION", "Energy used, in millijoules.", "energy_joules", 1000),
    _scaled("SM_CLOCK", "Compute clock, in MHz.", "clock_hertz", 1e-6),
    _scaled("MEM_CLOCK", "Memory clock, in MHz.", "memory_clock_hertz", 1e-6),
    _scaled("PCIE_REPLAY_COUNTER", "PCIe packets sent again.", "pcie_replays"),
    _scaled("ECC_SBE_VOL_TOTAL", "Corrected memory errors.", "ecc_corrected_errors"),
    _scaled("ECC_DBE_VOL_TOTAL", "Uncorrected memory errors.", "ecc_uncorrected_errors"),
    _scaled("CORRECTABLE_REMAPPED_ROWS", "Rows remapped, corrected.", "remapped_corrected_rows"),
    _scaled(
        "UNCORRECTABLE_REMAPPED_ROWS", "Rows remapped, uncorrected.", "remapped_uncorrected_rows"
    ),
    _row("ROW_REMAP_FAILURE", "1 if a row could not be remapped.", _remap_failure),
    _row("XID_ERRORS", "The last Xid; 0 if none since a `clear`.", lambda device: device.last_xid),
    _scaled("ENC_UTIL", "Encoder load, in percent.", "encoder_utilization_ratio", 100),
    _scaled("DEC_UTIL", "Decoder load, in percent.", "decoder_utilization_ratio", 100),
    _scaled(
        "NVLINK_BANDWIDTH_TOTAL", "NVLink data, in MiB a second.", "link_bytes_per_second", _MIB
    ),
    _row("VGPU_LICENSE_STATUS", "1 for a virtual GPU that has its licence.", _licence),
    _profiled("GR_ENGINE_ACTIVE", "engine_active_ratio"),
    _profiled("SM_ACTIVE", "sm_active_ratio"),
    _profiled("SM_OCCUPANCY", "sm_occupancy_ratio"),
    _profiled("PIPE_TENSOR_ACTIVE", "tensor_active_ratio"),
    _profiled("PIPE_FP64_ACTIVE", "fp64_active_ratio"),
    _profiled("PIPE_FP32_ACTIVE", "fp32_active_ratio"),
    _profiled("PIPE_FP16_ACTIVE", "fp16_active_ratio"),
    _profiled("DRAM_ACTIVE", "memory_bandwidth_ratio"),
    _profiled("PCIE_TX_BYTES", "pcie_transmit_bytes_per_second"),
    _profiled("PCIE_RX_BYTES", "pcie_receive_bytes_per_second"),
    _profiled("NVLINK_TX_BYTES", "link_transmit_bytes_per_second"),
    _profiled("NVLINK_RX_BYTES", "link_receive_bytes_per_second"),
)
