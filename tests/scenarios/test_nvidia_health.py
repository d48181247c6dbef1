"""The states of an NVIDIA GPU that keep work off it, and their harmless look-alikes."""

import json

import pytest

STATES = [
    ({"compute_mode": 2}, "unhealthy", ["compute_prohibited"]),
    ({"compute_mode": 3}, "healthy", ["exclusive_process"]),
    ({"compute_mode": 3, "processes": "7:1"}, "healthy", ["exclusive_process", "exclusive_in_use"]),
    ({"processes": "7:1"}, "healthy", []),
    ({"sram_exceeded": 1}, "unhealthy", ["sram_worn"]),
    ({"unrepairable": 1}, "degraded", ["memory_unrepairable"]),
    ({"unrepairable": 1, "versioned_flag": 1}, "degraded", ["memory_unrepairable"]),
    ({"versioned_flag": 1}, "healthy", []),
    ({"channel_repair": 1}, "degraded", ["repair_pending"]),
    ({"tpc_repair": 1}, "degraded", ["repair_pending"]),
    ({"virtualization": 2, "licensed": 0}, "degraded", ["unlicensed"]),
    ({"virtualization": 2, "licensed": 1}, "healthy", []),
    ({"virtualization": 1}, "healthy", []),
    ({"virtualization": 3}, "healthy", ["vgpu_host"]),
    ({"throttle": 0x8}, "degraded", ["hardware_slowdown"]),
    ({"throttle": 0x48}, "degraded", ["thermal_slowdown"]),
    ({"load": 98, "generation": 1}, "degraded", ["pcie_slow"]),
    ({"load": 3, "generation": 1}, "healthy", []),
    ({"load": 98, "generation": 4, "max_generation": 4}, "healthy", []),
    ({"load": 98, "generation": 3, "virtualization": 1}, "healthy", []),
    ({"name": "NVIDIA GB10", "c2c": 1, "load": 98, "width": 1, "generation": 1}, "healthy", []),
    ({"name": "NVIDIA GH200 480GB", "c2c": 1, "width": 1}, "healthy", []),
    ({"c2c": 0, "width": 1}, "degraded", ["pcie_narrow"]),
    ({"field91": 18, "peer": "FFFFFFFF:FF:FF.0"}, "healthy", []),
]


def test_each_state_has_its_reason_and_costs_no_other_gpu(host, show):
    gpus = [host.add_nvidia(**state)[0] for state, _, _ in STATES]

    view = show()

    found = [(view[gpu]["health"], view.codes(gpu)) for gpu in gpus]
    assert found == [(health, codes) for _, health, codes in STATES]
    assert [gpu.id in view.offered for gpu in gpus] == [
        health != "unhealthy" and codes != ["vgpu_host"] for _, health, codes in STATES
    ]
    assert view.capacity["GPU"] == len(STATES) - 1
    assert (view.probes["nvidia"]["discarded"], view.probes["nvidia"]["notes"]) == (0, [])


@pytest.mark.parametrize(
    ("confidential", "ready", "codes"), [(1, 0, ["confidential_not_ready"]), (1, 1, []), (0, 0, [])]
)
def test_the_ready_state_counts_only_under_confidential_computing(
    host, show, confidential, ready, codes
):
    (gpu,) = host.add_nvidia()
    host.nvml.set(confidential=confidential, ready=ready)

    assert show().codes(gpu) == codes


def test_a_mig_instance_has_a_compute_mode_of_its_own(host, show):
    (gpu,) = host.add_nvidia()
    barred, _ = gpu.split({0: "1g.10gb", 1: "1g.10gb"})
    barred.set(compute_mode=2)

    view = show()

    assert (view.gpus, view.codes(f"{gpu.id}-mig1.0")) == ((1, 2), ["compute_prohibited"])


def test_fit_shares_no_exclusive_gpu_and_gives_none_that_is_taken(host, cli):
    taken, free = host.add_nvidia(2, compute_mode=3)
    taken.set(processes="7:1")

    def devices(count):
        return json.loads(cli("fit", "--json", "--count", count).stdout)["devices"]

    assert [devices(count) for count in ("0.5", "1", "2")] == [[], [free.id], []]


def test_a_query_that_needs_root_is_one_note_on_the_probe(host, serve):
    for gpu in (gpus := host.add_nvidia(2)):
        gpu.fail(4, "nvmlDeviceGetSramEccErrorStatus")
    daemon = serve()
    daemon.settled()

    def noted_once(view):
        (note,) = view.probes["nvidia"]["notes"]
        return "SramEccErrorStatus" in note and not any(map(view.codes, gpus))

    daemon.after_polls(6, meanwhile=noted_once)


def test_a_link_is_down_where_a_sibling_has_it_up(host, show):
    def board(name, links, *downs, **values):
        return [
            host.add_nvidia(name=name, field91=links, links_down=down, **values)[0]
            for down in downs
        ]

    ampere = dict(capability_major=8)
    dead, *a100s = board("NVIDIA A100-SXM4-80GB", 12, 0xFFF, 0, 0, 0, **ampere)
    batched, *h100s = board("NVIDIA H100 80GB HBM3", 18, 0b100, 0, field165=1)
    harmless = [
        *board("NVIDIA A800-SXM4-80GB", 12, 0xF00, 0x00F, **ampere),
        *board("NVIDIA H200", 18, 2**18 - 1, 2**18 - 1),
        *board("NVIDIA A100 80GB PCIe", 12, 0, 0, 0xFFF, **ampere),
        *board("NVIDIA RTX A6000", 4, 0, 0, 0xF, **ampere),
        *board("Tesla V100-SXM2-16GB", 6, 0b11, 0b1, capability_major=7),
    ]

    view = show()

    assert view.codes(dead) == view.codes(batched) == ["link_down"]
    assert not any(map(view.codes, [*a100s, *h100s, *harmless]))
