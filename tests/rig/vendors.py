"""One fixture per probe: how to put its cards on a fake host, and what must come of them.

Every one is a reconstruction from drivers' sources and documentation. None is a capture.
"""

from collections.abc import Callable
from typing import NamedTuple


class Fixture(NamedTuple):
    # Takes the host and a count; returns the cards' PCI addresses.
    install: Callable
    vendor: str
    resource: str
    type: str | None
    variable: str
    units: int = 1


def _nvidia(host, count):
    return [card.id for card in host.add_nvidia(count)]


def _metax(host, count):
    return [card.id for card in host.add_metax(count)]


def _google(host, count):
    return host.add_tpus(count)


def on_bus(vendor, device, kind=0x120000, driver="driver", node=None, **files):
    """Cards that are only PCI functions, with a device file each if `node` gives its pattern."""

    def install(host, count):
        for number in range(count) if node else ():
            host.write(f"dev/{node.format(number)}")
        return [
            host.add_function(host.new_address(), vendor, device, kind, driver, **files)
            for _ in range(count)
        ]

    return install


def _hwmon(**files):
    return {f"hwmon/hwmon3/{name}": value for name, value in files.items()}


def add_kfd_node(host, address, partition=0, **more):
    nodes = "sys/class/kfd/kfd/topology/nodes"
    host.write(f"{nodes}/0/properties", "cpu_cores_count 64\nsimd_count 0\nvendor_id 0")
    number, bus = len(list((host.root / nodes).iterdir())), int(address[5:7], 16)
    properties = dict(
        simd_count=152,
        vendor_id=4098,
        domain=0,
        location_id=bus << 8 | partition,
        unique_id=0xABC000 + bus,
        drm_render_minor=127 + number,
        num_xcc=1,
    )
    host.write(
        f"{nodes}/{number}/properties",
        "\n".join(f"{k} {v}" for k, v in (properties | more).items()),
    )
    host.write(f"{nodes}/{number}/mem_banks/0/properties", f"size_in_bytes {24 * 2**30}")


def amd(host, count, device=0x74A1, partitions=1):
    files = dict(mem_info_vram_total=192 * 2**30, mem_info_vram_used=2**30, gpu_busy_percent=37)
    files |= {
        "ras/umc_err_count": "ue: 0\nce: 5",
        "current_compute_partition": "CPX" if partitions > 1 else "SPX",
    }
    files |= _hwmon(temp2_input=45500, temp2_label="junction", temp3_input=38000, temp3_label="mem")
    files |= _hwmon(power1_input=140_000_000, power1_cap=750_000_000)
    addresses = on_bus(0x1002, device, driver="amdgpu", **files)(host, count)
    for address in addresses:
        for partition in range(partitions):
            add_kfd_node(host, address, partition)
    return addresses


def _in_class(host, addresses, name, **files):
    for number, address in enumerate(addresses):
        host.link(f"sys/class/{name}{number}/device", f"../../../../{host.function(address)}")
        for file, value in files.items():
            host.write(f"sys/class/{name}{number}/{file}", value)
    return addresses


def _gaudi(host, count):
    files = dict(status="Operational", max_power=600_000) | _hwmon(
        temp1_input=31000, power1_input=90_000_000
    )
    addresses = on_bus(0x1DA3, 0x1020, driver="habanalabs", **files)(host, count)
    for module, address in enumerate(reversed(addresses)):
        host.write(f"{host.function(address)}/module_id", module)
    return _in_class(host, addresses, "accel/accel")


def neuron(host, count, device=0x7364, cores=8):
    for chip in range(count):
        folder = f"sys/class/neuron_device/neuron{chip}"
        host.write(f"{folder}/stats/hardware/mem_ecc_uncorrected", 0)
        for core in range(cores):
            memory = f"{folder}/neuron_core{core}/stats/memory_usage/device_mem"
            host.write(f"{memory}/total", 100)
            # The size of the last allocation or release.
            host.write(f"{memory}/present", 7)
    return on_bus(0x1D0F, device, 0x088000, "neuron-driver")(host, count)


def _tenstorrent(host, count):
    files = _hwmon(temp1_input=48000, power1_input=21_000_000, power1_max=160_000_000)
    addresses = on_bus(0x1E52, 0x401E, driver="tenstorrent", **files)(host, count)
    return _in_class(host, addresses, "tenstorrent/tenstorrent!")


_intel = on_bus(
    0x8086, 0x0BD5, 0x038000, "i915", **_hwmon(energy1_input=5_000_000, power1_max=600_000_000)
)

FIXTURES = {
    "nvidia": Fixture(_nvidia, "nvidia", "GPU", "H100", "CUDA_VISIBLE_DEVICES"),
    "metax": Fixture(_metax, "metax", "GPU", "MXC500", "CUDA_VISIBLE_DEVICES"),
    "google": Fixture(_google, "google", "TPU", "TPU-V6E", "TPU_VISIBLE_CHIPS"),
    "amd": Fixture(amd, "amd", "GPU", "AMD-Instinct-MI300X-OAM", "HIP_VISIBLE_DEVICES"),
    "intel": Fixture(_intel, "intel", "GPU", "Intel-GPU-Max-1550", "ZE_AFFINITY_MASK"),
    "intel-gaudi": Fixture(_gaudi, "intel", "HPU", "Intel-GAUDI2", "HABANA_VISIBLE_MODULES"),
    "aws": Fixture(neuron, "aws", "neuron_cores", "aws-neuron-core", "NEURON_RT_VISIBLE_CORES", 4),
    "tenstorrent": Fixture(_tenstorrent, "tenstorrent", "TTNPU", None, "TT_VISIBLE_DEVICES"),
    "huawei": Fixture(
        on_bus(0x19E5, 0xD802, node="davinci{}"),
        "huawei",
        "NPU",
        "Ascend910B",
        "ASCEND_RT_VISIBLE_DEVICES",
    ),
    "rebellions": Fixture(
        on_bus(0x1EFF, 0x1220, node="rbln{}"), "rebellions", "RBLN", "RBLN-CA22", "RBLN_DEVICES"
    ),
    "furiosa": Fixture(
        on_bus(0x1ED2, 0x0002), "furiosa", "FURIOSA", "FURIOSA_RNGDPLUS", "FURIOSA_DEVICES"
    ),
    "mobilint": Fixture(
        on_bus(0x209F, 0, node="aries{}"),
        "mobilint",
        "MBLT",
        "MOBILINT_ARIES",
        "QBRUNTIME_VISIBLE_DEVICES",
    ),
    "cambricon": Fixture(
        on_bus(0xCABC, 0x0370, node="cambricon_dev{}"),
        "cambricon",
        "MLU",
        "MLU370",
        "CN_VISIBLE_DEVICES",
    ),
    "mthreads": Fixture(
        on_bus(0x1ED5, 0x0323, 0x030200), "mthreads", "MTGPU", "MTT-S4000", "MUSA_VISIBLE_DEVICES"
    ),
    "hygon": Fixture(
        on_bus(0x1D94, 0x6211, 0x0B4000), "hygon", "DCU", "K100_AI", "HIP_VISIBLE_DEVICES"
    ),
    "iluvatar": Fixture(
        on_bus(0x1E3E, 2, node="iluvatar{}"), "iluvatar", "IXGPU", None, "CUDA_VISIBLE_DEVICES"
    ),
}
