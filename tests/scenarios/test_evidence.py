"""A fault that was read from a device clears only when the device shows it to be gone."""

import pytest

from rig import vendors
from rig.host import GIB

# A faulty state, its repair, the query that shows it, and its reason.
FAULTS = [
    ({"remap_failed": 1}, {"remap_failed": 0}, "RemappedRows", "remap_failed"),
    ({"remap_pending": 1}, {"remap_pending": 0}, "RemappedRows", "remap_pending"),
    ({"ecc_uncorrected": 2}, {"ecc_uncorrected": 0}, "TotalEccErrors", "ecc_uncorrected"),
    ({"field230": 3}, {"field230": 0}, "FieldValues", "recovery_advised"),
    ({"sram_exceeded": 1}, {"sram_exceeded": 0}, "SramEccErrorStatus", "sram_worn"),
    ({"compute_mode": 2}, {"compute_mode": 0}, "ComputeMode", "compute_prohibited"),
    ({"width": 4}, {"width": 16}, "CurrPcieLinkWidth", "pcie_narrow"),
    ({"fabric_state": 2}, {"fabric_state": 3}, "GpuFabricInfoV", "fabric_not_ready"),
    ({"field91": 18, "links_down": 1}, {"links_down": 0}, "NvLinkState", "link_down"),
]


@pytest.mark.parametrize("code", [999, 4], ids=["failed", "denied"])
def test_a_query_that_gives_no_answer_clears_nothing(host, serve, code):
    gpus = [host.add_nvidia(**state)[0] for state, *_ in FAULTS]
    daemon = serve(recovery_polls=0)

    def all_stand(view):
        return [view.codes(gpu)[:1] for gpu in gpus] == [[reason] for *_, reason in FAULTS]

    assert all_stand(daemon.settled())
    for gpu, (_, _, query, _) in zip(gpus, FAULTS, strict=True):
        gpu.fail(code, f"nvmlDeviceGet{query}").fail(code, "nvmlDeviceGetFieldValues")
    daemon.after_polls(6, meanwhile=all_stand)
    daemon.stop()
    daemon = serve(recovery_polls=0)
    assert all_stand(daemon.settled())

    for gpu, (_, repair, _, _) in zip(gpus, FAULTS, strict=True):
        gpu.set(**repair).repair()
    daemon.until(lambda view: not any(map(view.codes, gpus)))


def test_turning_mig_on_clears_nothing_and_a_reboot_only_what_a_reboot_repairs(
    host, serve, cli, show
):
    (gpu,) = host.add_nvidia(remap_failed=1, ecc_uncorrected=2)
    daemon = serve()
    daemon.settled()
    instance = f"{gpu.id}-mig1.0"

    gpu.set(ecc_uncorrected=None).split({0: "1g.10gb"})

    view = daemon.until(lambda view: len(view.devices) == 2)
    assert view.codes(instance) == ["remap_failed", "ecc_uncorrected"]
    daemon.stop()
    host.reboot()
    assert show("--local").codes(instance) == ["remap_failed"]
    assert cli("clear", gpu.id).exit_code == 0
    assert show("--local").offered == {instance}


def test_a_slow_link_stands_while_the_card_idles_and_clears_at_full_speed(host, serve):
    (gpu,) = host.add_nvidia(load=99, generation=3)
    daemon = serve()
    daemon.settled()

    gpu.set(load=0, generation=1)
    daemon.after_polls(2, meanwhile=lambda view: view.codes(gpu) == ["pcie_slow"])
    gpu.set(generation=5)
    daemon.until(lambda view: view.codes(gpu) == [])


def test_a_dies_fault_stands_while_its_query_fails(host, serve):
    (card,) = host.add_metax(name="MXC588", dies=2)
    card.add_part("die0", memory=32 * GIB)
    card.add_part("die1", memory=32 * GIB, unavailable="die hang")
    daemon = serve()
    daemon.settled()

    card.fail(1, "mxSmlGetDieUnavailableReason")

    daemon.after_polls(3, "metax", lambda view: view.offered == {f"{card.id}-die0"})


def test_a_card_that_dozes_off_with_a_fault_is_woken_to_show_its_repair(host, serve):
    (address,) = vendors.amd(host, 1)
    errors = f"{host.function(address)}/ras/umc_err_count"
    host.write(errors, "ue: 1\nce: 0")
    serve().saved(lambda state: state["findings"])
    host.write(f"{host.function(address)}/power/runtime_status", "suspended")
    daemon = serve()

    assert "ecc_uncorrected" in daemon.settled().codes(address)
    host.write(errors, "ue: 0\nce: 0")
    daemon.until(lambda view: view.codes(address) == ["asleep"])


def test_clear_by_address_spares_the_card_that_was_there_before(host, serve, cli, show):
    first, second = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    for gpu in (first, second):
        gpu.announce(79)
    daemon.until(lambda view: view.gpus == (0, 2))
    daemon.stop()
    swapped = second.id, first.id
    for gpu in (first, second):
        gpu.unplug()
    first.plug(swapped[0])
    second.plug(swapped[1])

    assert cli("clear", first.id).exit_code == 0

    assert show("--local").offered == {first.id}
