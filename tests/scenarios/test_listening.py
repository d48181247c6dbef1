"""Xids are heard, and counted once, whatever happens to the reading."""

import pytest

from rig.daemon import eventually


def timed_out(daemon, gpu):
    return daemon.until(lambda view: "timed_out" in view.codes(gpu))


@pytest.mark.parametrize(("fault", "wait_takes_lock"), [("hang", 0), ("lock", 0), ("lock", 1)])
def test_an_xid_raised_in_a_hang_is_latched_though_the_gpu_answers_again(
    host, serve, fault, wait_takes_lock
):
    bad, good = host.add_nvidia(2)
    host.nvml.set(lock_us=200, wait_takes_lock=wait_takes_lock)
    daemon = serve()
    daemon.settled()
    bad.fail(fault)
    timed_out(daemon, bad)
    daemon.after_polls(3)

    bad.announce(119)
    good.announce(13)
    bad.repair()

    daemon.until(lambda view: view.codes(bad) == ["xid_119"], lambda v: v.offered == {good.id})
    eventually(lambda: len(daemon.workers()) == 1)
    assert daemon.after_polls(1)[good]["event_counts"] == {"xid_13": 1}


def test_a_neighbours_xid_is_heard_while_a_replacement_opens_however_long_that_takes(host, serve):
    hung, other = host.add_nvidia(2)
    daemon = serve(deadline=1, init_deadline=1)
    daemon.settled()
    host.nvml.fail("hang", "nvmlInitWithFlags")
    hung.fail("lock")
    daemon.until(lambda view: view.state() == "timed_out")

    other.announce(48)

    daemon.until(lambda view: "xid_48" in view.codes(other))


def test_a_gpu_is_listened_to_before_its_turn_to_be_read(host, serve):
    first, last = host.add_nvidia(2)
    first.fail("lock", "nvmlDeviceGetMemoryInfo_v2")
    host.nvml.set(counted=1)
    daemon = serve(deadline="60s")
    eventually(lambda: any("MemoryInfo" in name for _, name in host.nvml.calls("call")))

    last.announce(48)
    first.repair()

    daemon.until(lambda view: view.codes(last) == ["xid_48"])


def test_no_xid_is_lost_or_counted_twice_while_two_workers_listen(host, serve):
    hung, busy = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()

    def announce(times, total):
        for _ in range(times):
            busy.announce(31)
        busy.announce(13 if total < 9 else 43)
        counts = daemon.until(lambda view: view[busy]["event_counts"].get("xid_31", 0) >= total)
        assert counts[busy]["event_counts"]["xid_31"] == total

    announce(2, 2)
    hung.fail("lock")
    timed_out(daemon, hung)
    daemon.after_polls(1)
    assert len(daemon.workers()) == 2
    announce(5, 7)
    hung.repair()
    daemon.until(lambda view: view.gpus == (2, 2))
    eventually(lambda: len(daemon.workers()) == 1)
    announce(3, 10)

    counts = daemon.after_polls(2)[busy]["event_counts"]
    assert counts == {"xid_31": 10, "xid_13": 2, "xid_43": 1}


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("nvmlEventSetCreate", 999),
        ("nvmlDeviceRegisterEvents", 999),
        ("nvmlDeviceRegisterEvents", 4),
    ],
)
def test_xids_that_are_not_heard_are_a_warning_until_a_retry_works(
    host, serve, cli, function, code
):
    gpu, _ = host.add_nvidia(2)
    host.nvml.fail(code, function)
    daemon = serve()

    view = daemon.settled()

    assert (view.verdict, "Xids are not being heard" in view.data["warnings"][0]) == ("fine", True)
    assert "Xids are not being heard" in cli("check").stdout
    host.nvml.repair()
    daemon.until(lambda view: not view.data["warnings"])
    gpu.announce(48)
    daemon.until(lambda view: view.codes(gpu) == ["xid_48"])


def test_a_gpu_that_has_no_events_is_a_note_and_no_warning(host, serve):
    host.add_nvidia()[0].fail(3, "nvmlDeviceRegisterEvents")

    view = serve().settled()

    assert (view.data["warnings"], "no Xids" in view.probes["nvidia"]["notes"][0]) == ([], True)
