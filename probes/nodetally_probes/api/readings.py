"""The catalogue of readings. The JSON schema, the metrics and their reference come from it."""

from typing import NamedTuple


class Reading(NamedTuple):
    """A number that a device can report, and the range outside which it cannot be true."""

    name: str
    help: str
    low: float
    high: float
    counter: bool = False


_PETABYTE = 2**50
# Libraries answer all-ones for "no value", so counts stop short of the 32-bit all-ones value.
_COUNT = 2**32 - 2

READINGS = (
    Reading("memory_total_bytes", "Device memory.", 1, _PETABYTE),
    Reading("memory_used_bytes", "Device memory in use.", 0, _PETABYTE),
    Reading("memory_reserved_bytes", "Device memory that the driver keeps.", 0, _PETABYTE),
    Reading("memory_free_bytes", "Device memory that a new job could take.", 0, _PETABYTE),
    Reading("utilization_ratio", "Share of time that the device was busy.", 0, 1),
    Reading("memory_utilization_ratio", "Share of time that its memory was busy.", 0, 1),
    Reading("temperature_celsius", "Chip temperature.", -60, 200),
    Reading("memory_temperature_celsius", "Memory temperature.", -60, 200),
    Reading("power_watts", "Board power draw.", 0, 10_000),
    Reading("power_limit_watts", "Board power limit in force.", 1, 10_000),
    Reading("power_limit_default_watts", "Board power limit as it was shipped.", 1, 10_000),
    Reading("energy_joules", "Energy used since the driver was loaded.", 0, 1e13, counter=True),
    Reading("clock_hertz", "Compute clock.", 0, 2e10),
    Reading("clock_max_hertz", "Highest compute clock.", 1, 2e10),
    Reading("memory_clock_hertz", "Memory clock.", 0, 5e10),
    Reading("ecc_corrected_errors", "Corrected memory errors.", 0, _COUNT, counter=True),
    Reading("ecc_uncorrected_errors", "Uncorrected memory errors.", 0, _COUNT, counter=True),
    Reading("ecc_lifetime_corrected_errors", "Corrected memory errors, ever.", 0, _COUNT, True),
    Reading("ecc_lifetime_uncorrected_errors", "Uncorrected memory errors, ever.", 0, _COUNT, True),
    Reading("ecc_mode", "1 if the memory's error correction is on.", 0, 1),
    Reading("remapped_corrected_rows", "Rows remapped after corrected errors.", 0, _COUNT),
    Reading("remapped_uncorrected_rows", "Rows remapped after uncorrected errors.", 0, _COUNT),
    Reading("pcie_link_generation", "PCIe generation in use; idle devices lower it.", 1, 8),
    Reading("pcie_link_generation_max", "Highest PCIe generation possible.", 1, 8),
    Reading("pcie_link_width", "PCIe lanes in use.", 1, 32),
    Reading("pcie_link_width_max", "PCIe lanes that both card and slot allow.", 1, 32),
    Reading("pcie_replays", "PCIe packets sent again.", 0, _COUNT, counter=True),
    Reading("persistence_mode", "1 if the driver stays loaded with no client.", 0, 1),
    Reading("links_up", "NVLink or MetaXLink ports that are up.", 0, 256),
    Reading("link_bytes_per_second", "Data over all NVLinks, both ways.", 0, _PETABYTE),
    Reading("encoder_utilization_ratio", "Share of time that the video encoder was busy.", 0, 1),
    Reading("decoder_utilization_ratio", "Share of time that the video decoder was busy.", 0, 1),
    Reading("licensed", "1 if a virtual GPU has its licence.", 0, 1),
    # The rest need `profiling`.
    Reading("engine_active_ratio", "Share of time that a kernel ran.", 0, 1),
    Reading("sm_active_ratio", "Share of the multiprocessors that were busy.", 0, 1),
    Reading("sm_occupancy_ratio", "Resident warps, as a share of the most.", 0, 1),
    Reading("tensor_active_ratio", "Share of time that the tensor cores were busy.", 0, 1),
    Reading("fp64_active_ratio", "Share of time that the FP64 units were busy.", 0, 1),
    Reading("fp32_active_ratio", "Share of time that the FP32 units were busy.", 0, 1),
    Reading("fp16_active_ratio", "Share of time that the FP16 units were busy.", 0, 1),
    Reading("memory_bandwidth_ratio", "Share of the memory's bandwidth in use.", 0, 1),
    Reading("pcie_transmit_bytes_per_second", "Sent over PCIe.", 0, _PETABYTE),
    Reading("pcie_receive_bytes_per_second", "Received over PCIe.", 0, _PETABYTE),
    Reading("link_transmit_bytes_per_second", "Sent over NVLink.", 0, _PETABYTE),
    Reading("link_receive_bytes_per_second", "Received over NVLink.", 0, _PETABYTE),
)
