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
        (0x1002, 0x150E, 0x038000, "amdgpu"),  # Ryzen AI 300 graphics
        (0x1002, 0x164E, 0x030000, "amdgpu"),  # Ryzen 7000 graphics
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


@pytest.mark.long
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


def test_a_device_file_that_cannot_be_examined_is_not_taken_for_one_not_given(host, show):
    FIXTURES["huawei"].install(host, 1)
    (file := host.root / "dev/davinci0").unlink()
    # No permission stops root, so the error is that of a name too long.
    file.symlink_to("x" * 300)

    assert show(container=True).state("huawei") == "failed"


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


def write_files(host, address, files):
    for name, value in files.items():
        host.write(f"{host.function(address)}/{name}", value)


def test_a_strix_halo_counts_with_the_memory_that_a_job_can_use(host, show):
    host.write("proc/meminfo", f"MemTotal: {124 * 2**20} kB\nMemAvailable:   {100 * 2**20} kB")
    cards = vendors.amd(host, 4, device=0x1586)
    sizes = [(1, 120, 30), (1, 120, 2), (1, 256, 0), (96, 16, 0)]
    for card, (vram, gtt, used) in zip(cards, sizes, strict=True):
        files = {"vram_total": vram, "gtt_total": gtt, "gtt_used": used}
        write_files(host, card, {f"mem_info_{name}": n * GIB for name, n in files.items()})
    (discrete,) = vendors.amd(host, 1)
    write_files(host, discrete, {"mem_info_gtt_total": 256 * GIB})

    view = show()

    assert (view.gpus, view[cards[0]]["type"]) == ((5, 5), "AMD-Strix-Halo")
    assert [
        (view[card]["memory_bytes"] / GIB, view[card]["readings"]["memory_free_bytes"] / GIB)
        for card in (*cards, discrete)
    ] == [(120, 90), (120, 100), (124, 100), (96, 95), (192, 191)]


def test_amd_errors_of_every_block_degrade_and_their_look_alikes_do_not(host, show):
    page = "0x00000001 : 0x00001000 : "
    cases = [
        ({"gfx_err_count": "ue: 3\nce: 0"}, ["ras_uncorrected"]),
        ({"aca_xgmi_wafl": "ue: 1\nce: 0\nde: 0"}, ["ras_uncorrected"]),
        ({"aca_sdma": "ue: 0\nce: 0\nde: 1"}, ["ras_uncorrected"]),
        ({"umc_err_count": "ue: 0\nce: 0\nde: 2"}, ["ecc_uncorrected"]),
        ({"gpu_vram_bad_pages": f"{page}R\n{page}P"}, ["remap_pending"]),
        ({"gpu_vram_bad_pages": f"{page}F\n{page}R"}, ["retirement_failed"]),
        ({"gpu_vram_bad_pages": f"{page}R", "gfx_err_count": "ue: 0\nce: 900"}, []),
        ({"gpu_vram_bad_pages": "", "features": "feature mask: 0x1", "event_state": "ue: 1"}, []),
        ({"umc_err_count": "Query currently inaccessible"}, []),
    ]
    cards = vendors.amd(host, len(cases))
    for card, (files, _) in zip(cards, cases, strict=True):
        write_files(host, card, {f"ras/{name}": text for name, text in files.items()})

    view = show()

    assert [(view[card]["health"], view.codes(card)) for card in cards] == [
        ("degraded" if codes else "healthy", codes) for _, codes in cases
    ]
    assert "gfx: 3 uncorrected" in view[cards[0]]["reasons"][0]["message"]
    assert view[cards[-1]]["readings"]["ecc_uncorrected_errors"] is None


def test_an_amd_error_is_found_in_rotation_and_clears_only_on_evidence(host, serve):
    (card,) = vendors.amd(host, 1)
    clean = {"ras/gfx_err_count": "ue: 0\nce: 0", "ras/gpu_vram_bad_pages": ""}
    write_files(host, card, clean)
    daemon = serve(recovery_polls=0)
    assert daemon.settled().codes(card) == []

    def standing(view):
        return {"ras_uncorrected", "retirement_failed"} <= set(view.codes(card))

    write_files(host, card, dict(zip(clean, ("ue: 1\nce: 0", "0x1 : 0x1000 : F"), strict=True)))
    daemon.until(standing)
    write_files(host, card, {"ras/gfx_err_count": "Query currently inaccessible"})
    host.link(f"{host.function(card)}/ras/gpu_vram_bad_pages", "unreadable")
    daemon.after_polls(2, "amd", standing)
    host.bind(card, None)
    daemon.until(lambda view: "driver_not_bound" in view.codes(card), standing)
    host.bind(card, "amdgpu")
    write_files(host, card, clean)
    daemon.until(lambda view: view.codes(card) == [])


def test_a_status_that_can_no_longer_be_read_clears_no_fault(host, serve):
    (gaudi,) = FIXTURES["intel-gaudi"].install(host, 1)
    (tpu,) = host.add_tpus(1, 0x005E, driver="tpu_v4")
    host.link("sys/class/accel/accel1/device", f"../../../{tpu}")
    host.write(tpu_status := "sys/class/accel/accel1/status", "DEAD")
    host.write(gaudi_status := f"{host.function(gaudi)}/status", "needs reset")
    daemon = serve(recovery_polls=0)
    daemon.settled()

    def standing(view):
        return "reset_required" in view.codes(gaudi) and "unavailable" in view.codes(tpu)

    for file in (tpu_status, gaudi_status):
        host.link(file, "unreadable")

    daemon.until(
        lambda view: "unavailable" in view.codes(gaudi) and "bus_only" in view.codes(tpu), standing
    )


def test_a_neuron_sum_that_lacks_a_part_is_no_reading(host, show):
    clean, faulty = vendors.neuron(host, 2)
    chips = "sys/class/neuron_device/neuron"
    for chip in (0, 1):
        host.link(f"{chips}{chip}/stats/hardware/sram_ecc_uncorrected", "unreadable")
    host.link(f"{chips}0/neuron_core1/stats/memory_usage/device_mem/total", "unreadable")
    host.write(f"{chips}1/stats/hardware/mem_ecc_uncorrected", 1)

    view = show()

    assert known(view[clean]) == known(view[faulty]) == known(view[f"{clean}-core0"]) == {}
    assert ["ecc_uncorrected" in view.codes(chip) for chip in (clean, faulty)] == [False, True]


def test_hwmon_files_are_taken_by_their_meaning_and_in_numeric_order(host, show):
    cases = [
        # i915: the card's folder, then a tile's.
        ({"9/energy1_input": 8_000_000, "10/energy1_input": 1_000_000}, {"energy_joules": 8}),
        ({"1/temp2_input": 40_000, "1/temp10_input": 70_000}, {"temperature_celsius": 40}),
        ({"1/temp6_input": 70_000, "1/temp6_label": "vram_ch_0"}, {}),
        ({"1/temp3_input": 0, "1/temp3_label": "mem"}, {}),
        # xe: the sustained limit goes before that of a burst, and 0 is no limit.
        ({"1/power1_max": 190 * 10**6, "1/power1_cap": 380 * 10**6}, {"power_limit_watts": 190}),
        ({"1/power1_max": 0, "1/power2_max": 150 * 10**6}, {"power_limit_watts": 150}),
        ({"1/power1_max": 0, "1/power1_cap": 380 * 10**6}, {"power_limit_watts": 380}),
    ]
    cards = vendors.on_bus(0x8086, 0xE20B, 0x030000, "xe")(host, len(cases))
    for card, (files, _) in zip(cards, cases, strict=True):
        write_files(host, card, {f"hwmon/hwmon{name}": value for name, value in files.items()})

    view = show()

    assert [known(view[card]) for card in cards] == [expected for _, expected in cases]


def test_intels_newest_and_earliest_data_centre_cards_count(host, show):
    for device, kind in [(0x0BD0, 0x038000), (0x674C, 0x120000), (0x674F, 0x038000)]:
        host.add_function(host.new_address(), 0x8086, device, kind, "xe")
    host.add_function(host.new_address(), 0x8086, 0x64A0, 0x030000, "xe")  # Lunar Lake graphics

    view = show()

    assert (view.gpus, len(view.devices)) == ((3, 3), 3)


@pytest.mark.parametrize("name", ["amd", "intel", "intel-gaudi", "aws", "tenstorrent", "huawei"])
def test_a_card_without_its_driver_is_suspended_too_and_is_no_sleeper(host, show, name):
    unbound, asleep = FIXTURES[name].install(host, 2)
    host.bind(unbound, None)
    for address in (unbound, asleep):
        host.write(f"{host.function(address)}/power/runtime_status", "suspended")

    view = show()

    assert (view.codes(unbound)[0], view.codes(asleep)[-1]) == ("driver_not_bound", "asleep")
