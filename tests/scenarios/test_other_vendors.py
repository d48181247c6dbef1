"""The vendors that are read through sysfs, beyond what the contract suite asks of each."""

import os

import pytest

from rig import vendors
from rig.host import GIB
from rig.libraries import build
from rig.vendors import FIXTURES


def known(device):
    return {name: value for name, value in device["readings"].items() if value is not None}


def block(host, path):
    """Make reading a file block, as a hung driver does."""
    os.mkfifo(pipe := host.folder / "pipe")
    pipe.replace(host.root / path)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "amd",
            dict(
                memory_total_bytes=192 * GIB,
                memory_used_bytes=GIB,
                memory_free_bytes=191 * GIB,
                utilization_ratio=0.37,
                temperature_celsius=45.5,
                memory_temperature_celsius=38,
                power_watts=140,
                power_limit_watts=750,
                ecc_corrected_errors=5,
                ecc_uncorrected_errors=0,
            ),
        ),
        ("intel", dict(energy_joules=5, power_limit_watts=600)),
        ("intel-gaudi", dict(temperature_celsius=31, power_watts=90, power_limit_watts=600)),
        ("tenstorrent", dict(temperature_celsius=48, power_watts=21, power_limit_watts=160)),
    ],
)
def test_readings_are_in_base_units_and_none_is_invented(host, show, name, expected):
    (address,) = FIXTURES[name].install(host, 1)

    assert known(show()[address]) == expected


def test_every_vendor_stands_beside_every_other_in_every_output(host, serve, cli):
    for fixture in FIXTURES.values():
        fixture.install(host, 1)
    daemon = serve(interval=5, deadline=30, max_age=120)

    view = daemon.settled()

    assert {probe["state"] for probe in view.probes.values()} == {"ok"}
    assert (view.gpus, view.allocatable["neuron_cores"], len(view.offered)) == (
        (4, 4),
        4,
        len(FIXTURES) + 3,
    )
    labels, report = cli("export", "kubernetes").stdout, cli("doctor").stdout
    for name, fixture in FIXTURES.items():
        assert daemon.metric("type_allocatable", vendor=fixture.vendor, resource=fixture.resource)
        assert f"nodetally/{fixture.resource.lower()}-milli=" in labels
        assert f"{name} bus" in report
    assert cli("check").exit_code == 0


def test_a_vendors_other_functions_never_count_and_start_no_worker(host, show):
    for ids in [
        (0x1002, 0x1586, 0x038000, "amdgpu"),  # Ryzen AI Max graphics
        (0x1002, 0x515E, 0x030000, "radeon"),  # a server's ES1000
        (0x1002, 0x7444, 0x0C0330),  # a Radeon's USB
        (0x8086, 0x7D55, 0x030000, "i915"),  # Meteor Lake graphics
        (0x8086, 0x7D1D, 0x120000, "intel_vpu"),
        (0x1D0F, 0xEC20, 0x020000, "ena"),
        (0x19E5, 0xA250, 0x120000, "hisi_zip"),
        (0x1D94, 0x1456, 0x108000, "ccp"),
        (0x1ED5, 0x03FF, 0x040300),
    ]:
        host.add_function(host.new_address(), *ids)

    view = show()

    assert view.capacity.keys() == {"CPU", "memory"}
    assert [view.codes(device["id"]) for device in view.devices] == [["unknown_accelerator"]] * 2
    assert {name for name, probe in view.probes.items() if probe["worker_starts"]} == {
        "nvidia",
        "metax",
    }


def test_amd_partitions_count_under_a_type_of_their_own(host, show):
    (split,) = vendors.amd(host, 1, partitions=8)
    (apu,) = vendors.amd(host, 1, device=0x74A0)
    (virtual,) = vendors.amd(host, 1, device=0x74B5)

    view = show()

    part = view[f"{split}-xcp7"]
    assert (part["type"], part["memory_bytes"], part["index"]) == (
        "AMD-Instinct-MI300X-OAM-CPX",
        24 * GIB,
        7,
    )
    assert (view.gpus, view[apu]["index"], view[apu]["type"]) == (
        (10, 10),
        8,
        "AMD-Instinct-MI300A",
    )
    assert view[virtual]["type"] == "AMD-Instinct-MI300X-OAM"


def test_a_sleeping_gpu_is_not_touched(host, show):
    (address,) = vendors.amd(host, 1)
    host.write(f"{host.function(address)}/power/runtime_status", "suspended")
    for name in ("gpu_busy_percent", "config", "current_link_width"):
        block(host, f"{host.function(address)}/{name}")

    view = show()

    assert (view.gpus, view.codes(address), known(view[address])) == ((1, 1), ["asleep"], {})


def test_a_read_that_blocks_is_handled_like_a_hung_library(host, serve):
    bad, good = vendors.amd(host, 2)
    daemon = serve()
    daemon.settled()
    file = f"{host.function(bad)}/gpu_busy_percent"

    block(host, file)

    daemon.until(lambda view: view.codes(bad) == ["timed_out"], lambda view: good in view.offered)
    host.write(file, 1)
    daemon.until(lambda view: view.gpus == (2, 2), lambda view: good in view.offered)


@pytest.mark.parametrize(
    ("name", "files", "codes"),
    [
        ("amd", {"ras/umc_err_count": "ue: 1\nce: 0"}, ["ecc_uncorrected"]),
        ("amd", {"gpu_busy_percent": "", "hwmon/hwmon3/temp2_input": ""}, ["read_failed"]),
        ("amd", {"ras/umc_err_count": "", "ras/aca_umc": "ue: 1\nce: 0"}, ["ecc_uncorrected"]),
        ("amd", {"gpu_busy_percent": "", "power/runtime_status": "suspending"}, ["asleep"]),
        ("intel", {"survivability_mode": ""}, ["unavailable"]),
        ("intel-gaudi", {"status": "needs reset"}, ["reset_required"]),
        ("intel-gaudi", {"status": "disabled"}, ["unavailable"]),
        ("intel-gaudi", {"status": "in reset after device release"}, []),
    ],
)
def test_health_from_sysfs(host, show, name, files, codes):
    (address,) = FIXTURES[name].install(host, 1)
    for file, value in files.items():
        host.write(f"{host.function(address)}/{file}", value)

    assert show().codes(address) == codes


def test_a_card_that_fell_off_the_bus_is_lost_though_its_folder_stays(host, show):
    lost, _ = FIXTURES["huawei"].install(host, 2)
    (host.root / host.function(lost) / "config").write_bytes(b"\xff" * 64)

    view = show()

    assert (view.codes(lost), view.allocatable["NPU"], view.capacity["NPU"]) == (["lost"], 1, 2)


def test_a_missing_device_file_is_a_fault_on_a_host_and_ordinary_in_a_container(host, show):
    other, given = FIXTURES["huawei"].install(host, 2)
    (host.root / "dev/davinci0").unlink()

    assert show().codes(other) == ["no_device_file", "bus_only"]
    view = show(container=True)
    assert (view.offered, view.codes(other)) == ({given}, ["not_given"])


def test_a_vendors_last_card_is_missed_too(host, serve):
    (address,) = vendors.amd(host, 1)
    daemon = serve()
    daemon.settled()

    host.remove_function(address)

    assert daemon.until(lambda view: view.codes(address) == ["missing"]).gpus == (0, 1)


def test_neuron_counts_logical_cores_and_reads_ranges(host, show):
    first, _ = vendors.neuron(host, 2)

    view = show(env={"NEURON_RT_VISIBLE_CORES": "1-3,6"})

    assert (view.allocatable["neuron_cores"], view.capacity["neuron_cores"]) == (4, 8)
    assert known(view[f"{first}-core1"]) == {"memory_used_bytes": 200}
    assert show(probes__aws__logical_nc_config=1).capacity["neuron_cores"] == 16


def test_neuron_chips_are_asked_where_they_sit(host, show):
    lost, good, unasked = vendors.neuron(host, 3)
    host.write("dev/neuron0", good)
    host.write("dev/neuron2", lost)
    (host.root / host.function(lost) / "config").write_bytes(b"\xff" * 64)

    view = show(env={"LD_PRELOAD": str(build("neuron"))})

    assert [view[chip]["minor"] for chip in (good, unasked, lost)] == [0, 1, 2]
    assert sorted(view[id]["index"] for id in view.offered) == list(range(8))


def test_neuron_errors_count_while_their_repair_is_pending(host, show):
    (chip,) = vendors.neuron(host, 1)
    host.write("sys/class/neuron_device/neuron0/stats/hardware/mem_ecc_repairable_uncorrected", 2)

    assert show()[chip]["readings"]["ecc_uncorrected_errors"] == 2


def test_an_amd_gpu_that_a_cgroup_denies_is_unknown_and_not_broken(host, show):
    denied, given = vendors.amd(host, 2)
    host.write("sys/class/kfd/kfd/topology/nodes/1/properties", "")

    view = show()

    assert (view[denied]["health"], view.codes(denied)) == ("unknown", ["access_denied"])
    assert (view.offered, view[given]["index"]) == ({given}, 0)


@pytest.mark.parametrize(("lanes", "codes"), [(16, []), (4, ["pcie_narrow"])])
def test_the_link_that_counts_is_the_one_outside_a_cards_own_switch(host, show, lanes, codes):
    (address,) = FIXTURES["intel"].install(host, 1)
    port = "sys/devices/pci0000:00/port"
    for folder, now, most in [("", 16, 16), ("up", lanes, 16), ("up/down", 1, 1)]:
        files = dict(vendor="0x8086", current_link_width=now, max_link_width=most)
        for name, value in files.items():
            host.write(f"{port}/{folder}/{name}", value)
    (host.root / host.function(address)).rename(card := host.root / port / "up/down" / address)
    host.link(f"sys/bus/pci/devices/{address}", card)
    host.write(card / "current_link_width", 1)

    view = show()

    assert (view[address]["readings"]["pcie_link_width"], view.codes(address)) == (lanes, codes)


def test_a_heartbeat_that_cannot_be_read_is_no_sign_of_life(host, show):
    (address,) = FIXTURES["tenstorrent"].install(host, 1)
    host.link("sys/class/tenstorrent/tenstorrent!0/tt_heartbeat", "unreadable")

    assert show().codes(address) == ["unavailable"]


def test_a_heartbeat_that_stops_takes_a_tenstorrent_card_out(host, serve):
    (address,) = FIXTURES["tenstorrent"].install(host, 1)
    host.write(beat := "sys/class/tenstorrent/tenstorrent!0/tt_heartbeat", 1)
    daemon = serve(recovery_polls=0)

    daemon.until(lambda view: view.codes(address) == ["unavailable"])
    host.write(beat, 2)
    daemon.until(lambda view: view.offered == {address})
