import pytest

from rig.host import GIB, H100, H100_BYTES


def test_an_h100_is_read_in_full_and_in_base_units(host, show):
    (gpu,) = host.add_nvidia(address="000f:cb:00.0", pci={"numa_node": 1, "local_cpulist": "32-63"})
    gpu.set(minor=5, used=GIB, load=37, memory_load=12, throttle=0x5, ecc_corrected=4)
    gpu.set(serial="1654922001234", part_number="692-2G520-0200-000")
    gpu.set(vbios="96.00.74.00.01", module=3)

    device = show()[gpu]

    readings = device.pop("readings")
    assert device == {
        "id": "000f:cb:00.0",
        "vendor": "nvidia",
        "probe": "nvidia",
        "resource": "GPU",
        "health": "healthy",
        "allocatable": True,
        "in_capacity": True,
        "type": "H100",
        "product": H100,
        "uuid": gpu.uuid,
        "pci_address": "000f:cb:00.0",
        "index": 0,
        "minor": 5,
        "socket_id": None,
        "serial": "1654922001234",
        "part_number": "692-2G520-0200-000",
        "firmware_version": "96.00.74.00.01",
        "slot": "module 3",
        "last_xid": 0,
        "recent_faults": 0,
        "usage": [],
        "verdict": "fine",
        "why": "It can take work",
        "own_fault": False,
        "pods": [],
        "inforom_version": None,
        "throttled_seconds": {"power_cap": 0},
        "repairs": {},
        "parent": None,
        "partition": None,
        "occupancy": "idle",
        "memory_bytes": 85520809984,
        "driver_version": "580.65.06",
        "runtime_version": "13.0",
        "compute_capability": "9.0",
        "numa_node": 1,
        "local_cpus": "32-63",
        "link_peers": [],
        "fabric_clique": None,
        "device_files": ["/dev/nvidia5"],
        "reasons": [],
        "throttle_reasons": ["idle", "power_cap"],
        "event_counts": {},
        "processes": None,
    }
    assert {name: value for name, value in readings.items() if value is not None} == {
        "memory_total_bytes": 85520809984,
        "memory_used_bytes": 1073741824,
        "memory_reserved_bytes": 502267904,
        "memory_free_bytes": 83944800256,
        "utilization_ratio": 0.37,
        "memory_utilization_ratio": 0.12,
        "temperature_celsius": 32,
        "memory_temperature_celsius": 40,
        "power_watts": 70.0,
        "power_limit_watts": 700.0,
        "power_limit_default_watts": 700.0,
        "clock_max_hertz": 1_980_000_000,
        "energy_joules": 123456.789,
        "clock_hertz": 1_980_000_000,
        "memory_clock_hertz": 2_619_000_000,
        "ecc_corrected_errors": 4,
        "ecc_uncorrected_errors": 0,
        "remapped_corrected_rows": 0,
        "remapped_uncorrected_rows": 0,
        "pcie_link_generation": 5,
        "pcie_link_generation_max": 5,
        "pcie_link_width": 16,
        "pcie_link_width_max": 16,
        "pcie_replays": 0,
    }


def test_an_older_driver_costs_only_the_fields_that_it_lacks(host, show):
    (gpu,) = host.add_nvidia(throttle=0x4)
    host.nvml.install(old=True)

    device = show()[gpu]

    assert (device["health"], device["runtime_version"]) == ("healthy", "13.0")
    assert device["throttle_reasons"] == ["power_cap"]
    assert device["readings"]["temperature_celsius"] == 32
    assert device["readings"]["memory_total_bytes"] == H100_BYTES
    assert device["readings"]["memory_reserved_bytes"] is None
    assert device["readings"]["memory_temperature_celsius"] is None


def test_an_older_driver_still_shows_a_fabric_that_is_not_ready(host, show):
    (gpu,) = host.add_nvidia(fabric_state=2)
    host.nvml.install(old=True)

    assert show().codes(gpu) == ["fabric_not_ready"]


@pytest.mark.long
def test_what_should_never_change_is_neither_stuck_nor_lent_to_another_card(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()

    gpu.set(name="NVIDIA H200")
    daemon.until(lambda view: view[gpu]["type"] == "H200")
    gpu.set(name="NVIDIA L4", max_generation=4, uuid=(other := host.new_uuid("GPU")))

    view = daemon.until(lambda view: view[gpu]["uuid"] == other)
    assert (view[gpu]["type"], view[gpu]["readings"]["pcie_link_generation_max"]) == ("L4", 4)


@pytest.mark.parametrize(("code", "reason"), [(999, "read_failed"), (4, "access_denied")])
def test_what_is_remembered_of_a_gpu_is_no_sign_of_life(host, serve, code, reason):
    bad, _ = host.add_nvidia(2)
    daemon = serve(interval="500ms")
    daemon.settled()
    for spared in ("HandleByIndex_v2", "UUID", "MinorNumber", "MigMode"):
        bad.fail("none", f"nvmlDeviceGet{spared}")

    bad.fail(code)

    assert daemon.after_polls(1).codes(bad) == [reason]


@pytest.mark.parametrize("code", [3, 4, 13, 21, 27, 999])
def test_an_error_on_one_field_costs_that_field(host, show, code):
    (gpu,) = host.add_nvidia()
    gpu.fail(code, "nvmlDeviceGetUtilizationRates")

    device = show()[gpu]

    assert (device["health"], device["allocatable"]) == ("healthy", True)
    assert device["readings"]["utilization_ratio"] is None
    assert device["readings"]["temperature_celsius"] == 32


@pytest.mark.parametrize("name", ["", "   ", "\udcff\udcfejunk", None])
def test_a_gpu_with_no_readable_name_has_no_type_and_still_counts(host, show, name):
    (gpu,) = host.add_nvidia(name=name)

    view = show()

    assert (view[gpu]["type"], view[gpu]["product"], view.gpus) == (None, None, (1, 1))
    assert not [key for key in view.capacity if key.startswith("accelerator_type")]
    assert "ray.io/accelerator-type" not in view.labels


def test_unified_memory_is_unknown_and_not_zero_nor_the_hosts(host, show):
    (gpu,) = host.add_nvidia(name="NVIDIA GB10", kind=0x030000, memory=None, power_limit_mw=None)

    view = show()

    assert view.gpus == (1, 1)
    assert view[gpu]["readings"]["memory_total_bytes"] is None
    assert view.resources["accelerators"][0]["memory_bytes"] is None


def test_a_jetson_gpu_is_on_no_bus_and_goes_by_its_uuid(host, show):
    (gpu,) = host.add_nvidia(name="Orin (nvgpu)")
    host.remove_function(gpu.id)
    gpu.set(bus_id=None)
    host.write("etc/nv_tegra_release", "# R36")

    view = show()

    assert view.gpus == (1, 1)
    assert view[gpu.uuid]["pci_address"] is None


def test_a_jetson_without_nvml_is_not_taken_for_a_host_without_a_gpu(host, show):
    host.write("sys/devices/soc0/family", "Tegra")

    view = show()

    assert (view.gpus, view.state()) == ((0, 1), "no_library")


def test_wsl2_counts_the_gpu_that_the_bus_does_not_show(host, show):
    (gpu,) = host.add_nvidia()
    host.remove_function(gpu.id)
    host.add_function("4d3c:00:00.0", 0x1414, 0x008E, 0x030200, "dxgkrnl")
    host.write("dev/dxg")

    assert show().gpus == (1, 1)


@pytest.mark.parametrize("fault", [None, "nvmlDeviceGetCount_v2", "nvmlDeviceGetHandleByIndex_v2"])
def test_the_library_is_shut_down_also_after_an_error(host, show, fault):
    host.add_nvidia()
    if fault:
        host.nvml.fail(999, fault)

    assert show().gpus == (0 if fault else 1, 1)

    opened = [pid for pid, _ in host.nvml.calls("init")]
    assert opened
    assert [pid for pid, _ in host.nvml.calls("shutdown")] == opened


def test_index_minor_and_address_are_separate_facts(host, show):
    first, second = host.add_nvidia(2)
    first.set(minor=1)
    second.set(minor=0)

    view = show()

    assert [(view[gpu]["index"], view[gpu]["minor"]) for gpu in (first, second)] == [(0, 1), (1, 0)]


def move_library(host, folder):
    (host.root / folder).mkdir(parents=True)
    return host.nvml.file.rename(host.root / folder / host.nvml.file.name)


@pytest.mark.parametrize(
    "folder",
    [
        pytest.param("run/nvidia/driver/usr/lib/x86_64-linux-gnu", id="the Operator on Ubuntu"),
        pytest.param("run/nvidia/driver/usr/lib64", id="the Operator on RHEL"),
        pytest.param("usr/lib/x86_64-linux-gnu/nvidia/current", id="Debian"),
        pytest.param("usr/lib64", id="Amazon Linux"),
        pytest.param("home/kubernetes/bin/nvidia/lib64", id="GKE"),
        pytest.param("usr/lib/nvidia/tesla", id="Bottlerocket"),
        pytest.param("usr/lib", id="a newer Bottlerocket"),
        pytest.param("usr/local/glibc/lib", id="Talos"),
        pytest.param("usr/local/glibc/usr/lib", id="a newer Talos"),
        pytest.param("usr/local/lib", id="the newest Talos"),
    ],
)
def test_in_a_container_without_the_driver_the_hosts_library_is_loaded(host, show, folder):
    host.add_nvidia()
    moved = move_library(host, folder)

    view = show()

    assert (view.gpus, view.probes["nvidia"]["library"]) == ((1, 1), str(moved))


def test_a_driver_in_an_unusual_place_is_found_by_the_setting_or_by_the_operators_note(host, show):
    host.add_nvidia()
    move_library(host, "opt/vendor/usr/lib64")
    assert "`driver_root` names another" in show().probes["nvidia"]["message"]
    wrong = show(probes__nvidia__driver_root="/opt/other").probes["nvidia"]
    assert (wrong["state"], "(/opt/other)" in wrong["message"]) == ("no_library", True)

    assert show(probes__nvidia__driver_root="/opt/vendor").gpus == (1, 1)
    note = "IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT=/opt/vendor\nDRIVER_ROOT_CTR_PATH=/driver-root"
    host.write("run/nvidia/validations/driver-ready", note)
    assert show().gpus == (1, 1)


def test_the_operators_driver_is_preferred_to_a_library_left_on_the_host(host, show):
    host.add_nvidia()
    move_library(host, "usr/lib64")
    host.nvml.install()
    current = move_library(host, "run/nvidia/driver/usr/lib64")

    assert show().probes["nvidia"]["library"] == str(current)


def test_a_library_on_the_host_that_cannot_be_loaded_is_named_with_the_cause(host, show):
    host.add_nvidia()
    (library := move_library(host, "usr/lib64")).write_text("cut short")

    assert show().probes["nvidia"]["message"] == f"{library}: file too short"
