"""A card that keeps failing, though each reboot or `clear` makes it look healthy."""

import pytest

pytestmark = pytest.mark.long


def fail_and_clear(daemon, cli, gpu):
    gpu.announce(79)
    daemon.until(lambda view: "xid_79" in view.codes(gpu))
    cli("clear", gpu.id)
    return daemon.view()


def test_faults_follow_a_card_across_reboots_and_slots_until_they_are_forgotten(host, serve, cli):
    gpu, other = host.add_nvidia(2)
    for slot in ("0000:40:00.0", "0000:41:00.0"):
        daemon = serve()
        daemon.settled()
        gpu.announce(79)
        daemon.until(lambda view: view.gpus == (1, 2))
        daemon.stop()
        host.reboot()
        gpu.unplug()
        gpu.plug(slot)
    daemon = serve()
    assert daemon.settled().codes(gpu) == []

    view = fail_and_clear(daemon, cli, gpu)

    assert (view.codes(gpu), view[gpu]["health"], view.gpus) == (
        ["repeat_faults"],
        "degraded",
        (2, 2),
    )
    assert [view[card]["recent_faults"] for card in (gpu, other)] == [3, 0]
    daemon.stop()
    daemon = serve(policy__repeat_faults="unhealthy")
    assert daemon.after_polls(2).offered == {other.id}
    assert cli("clear", gpu.id, "--forget").exit_code == 0
    view = daemon.after_polls(2)
    assert (view.gpus, view[gpu]["recent_faults"]) == ((2, 2), 0)


def test_one_outage_is_one_episode_whatever_happens_in_it(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    gpu.announce(48)
    gpu.announce(79)
    gpu.fail(15)
    daemon.until(lambda view: len(view.codes(gpu)) == 3)

    cli("pause")
    cli("resume")
    cli("clear", gpu.id)
    daemon.after_polls(2)
    daemon.stop()
    host.reboot()

    assert serve().after_polls(2)[gpu]["recent_faults"] == 1


def test_a_drivers_failure_a_cordon_a_pause_and_heat_are_no_episodes(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()

    for command in ("cordon", "uncordon", "pause", "resume"):
        assert cli(command).exit_code == 0
    gpu.set(throttle=0x40)
    daemon.until(lambda view: view[gpu]["health"] == "degraded")
    gpu.set(throttle=0)
    host.bind(gpu.id, None)
    gpu.unlist()
    daemon.until(lambda view: view.gpus == (0, 1))
    daemon.after_polls(3)
    gpu.plug()
    daemon.until(lambda view: view.gpus == (1, 1))
    host.nvml.fail(9)
    daemon.until(lambda view: view.gpus == (0, 1))
    host.nvml.repair()

    assert daemon.until(lambda view: view.gpus == (1, 1))[gpu]["recent_faults"] == 0


def test_a_quarantined_card_stays_in_its_last_episode(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve(policy__repeat_faults="unhealthy")
    daemon.settled()

    counts = [fail_and_clear(daemon, cli, gpu)[gpu]["recent_faults"] for _ in range(4)]

    assert (counts, daemon.view().gpus) == ([1, 2, 3, 3], (0, 1))
