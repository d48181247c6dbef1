"""Nothing but evidence ends a fault: no restart, no pause, no stale data and no step of a clock."""

import json

import pytest

from rig.libc import Libc

pytestmark = pytest.mark.long

DAY = 86400


def test_links_that_all_cards_have_lost_stay_missed_until_a_reboot(host, serve, show):
    gpus = host.add_nvidia(2, field91=18, field165=1)
    daemon = serve()
    daemon.settled()
    for gpu in gpus:
        gpu.set(links_down=0b1111)
    daemon.until(lambda view: all("14 of 18" in str(view[gpu]["reasons"]) for gpu in gpus))
    daemon.stop()

    daemon = serve()
    assert [daemon.after_polls(2).codes(gpu) for gpu in gpus] == [["link_down"]] * 2
    daemon.stop()
    # 0.2.0 stores no number of links beside the fault.
    state = json.loads((file := host.state_dir / "state.json").read_text())
    del state["most_links_up"]
    file.write_text(json.dumps(state))
    assert show("--local").codes(gpus[0]) == ["link_down"]
    # A model that leaves links unused on every card looks the same, but for its past.
    host.reboot()
    assert show("--local").codes(gpus[0]) == []


def test_a_pause_and_a_restart_hide_no_fault_and_no_remedy(host, serve, cli):
    worn, lost, hot, sound, unlisted = gpus = host.add_nvidia(5)
    daemon = serve()
    daemon.settled()
    worn.set(remap_failed=1)
    lost.fail(15)
    hot.set(throttle=0x40)
    unlisted.unlist()
    before = daemon.until(lambda view: view.gpus == (2, 5) and view.codes(hot))

    assert cli("pause").exit_code == 0

    for _ in ("paused", "restarted"):
        view = daemon.settled()
        for gpu in gpus:
            assert [r for r in view[gpu]["reasons"] if r["code"] != "paused"] == before[gpu][
                "reasons"
            ]
        verdicts = [view[gpu]["verdict"] for gpu in (worn, lost, unlisted, hot, sound)]
        assert (verdicts, cli("check").exit_code) == (["faulty"] * 3 + ["held"] * 2, 1)
        daemon.stop()
        daemon = serve()
    daemon.settled()
    for gpu in gpus:
        gpu.set(remap_failed=0, throttle=0).repair().relist()
    assert cli("resume").exit_code == 0
    view = daemon.until(lambda view: view.gpus == (5, 5) and not view.codes(hot))
    assert [view[gpu]["recent_faults"] for gpu in gpus] == [1, 1, 0, 0, 1]


def test_a_call_that_asks_for_a_reset_ends_with_a_good_read_where_no_query_could_end_it(
    host, serve
):
    gpu, _ = host.add_nvidia(2, field230=None)
    daemon = serve()
    daemon.settled()
    gpu.fail(16)
    daemon.until(lambda view: view.codes(gpu) == ["reset_required"])

    gpu.repair()

    daemon.until(lambda view: view.gpus == (2, 2))


def test_a_clock_that_is_far_ahead_for_a_moment_ends_no_count_and_no_cordon(host, serve, cli):
    failing, cordoned = host.add_nvidia(2)
    libc = Libc(host)
    daemon = serve(env=libc.env, interval="500ms")
    daemon.settled()
    assert cli("cordon", cordoned.id, "--for=1h").exit_code == 0
    failing.announce(48)
    daemon.until(lambda view: view[failing]["recent_faults"])
    assert cli("clear", failing.id).exit_code == 0

    def is_as_before(view):
        return (view[failing]["recent_faults"], view.offered) == (1, {failing.id})

    libc.set(clock=400 * DAY)
    daemon.after_polls(2, meanwhile=is_as_before)
    libc.set(clock=0)
    daemon.after_polls(1, meanwhile=is_as_before)
    daemon.stop()

    # A daemon that starts under the wrong clock cannot know better, but it forgets no fault.
    libc.set(clock=400 * DAY)
    daemon = serve(env=libc.env)
    assert daemon.after_polls(2)[failing]["recent_faults"] == 0
    libc.set(clock=0)
    daemon.until(lambda view: view[failing]["recent_faults"] == 1)


def test_a_clear_that_is_gone_for_a_moment_does_not_act_again(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    assert cli("clear", gpu.id).exit_code == 0
    gpu.announce(95)
    daemon.until(lambda view: not view.offered)
    (mark,) = host.state_dir.glob("clear-*")

    mark.rename(host.folder / "away")
    daemon.until(lambda view: not view.data["marks"])
    (host.folder / "away").rename(mark)

    assert daemon.until(lambda view: view.data["marks"]).codes(gpu) == ["xid_95"]


def test_a_card_that_is_listed_again_is_not_missing_though_it_cannot_be_opened(host, serve):
    _, gpu = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    gpu.unlist()
    daemon.until(lambda view: view.codes(gpu) == ["not_listed"])

    gpu.fail(17).relist()

    daemon.until(lambda view: "not_listed" not in view.codes(gpu))
