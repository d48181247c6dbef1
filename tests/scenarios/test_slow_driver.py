"""A library that takes one call at a time, each for milliseconds, as NVML does on large hosts.

The figures at the default settings are the benchmark's. These tests assert order.
"""

import contextlib
import os
import signal
import time
from collections import Counter

import pytest

from rig.daemon import codes, eventually

pytestmark = pytest.mark.long

# Real libraries answer some calls from memory, which then get past a lock that is held.
FROM_MEMORY = "nvmlDeviceGetCount_v2,nvmlDeviceGetHandleByIndex_v2,nvmlDeviceGetUUID"


def linked(host, count, **values):
    return host.add_nvidia(count, field91=18, peer="00000000:0A:00.0", **values)


def ids(cards):
    return {card.id for card in cards}


def blames_only(*cards):
    def check(view):
        return {d["id"] for d in view.devices if d["health"] == "unhealthy"} <= ids(cards)

    return check


def test_a_read_that_outlasts_the_deadline_call_by_call_is_no_hang(host, serve):
    gpus = linked(host, 4)
    host.nvml.set(lock_us=15_000)
    daemon = serve(deadline="700ms")

    daemon.until(lambda view: view.offered == ids(gpus), blames_only())
    view = daemon.after_polls(0, meanwhile=lambda view: view.offered == ids(gpus))

    assert view.probes["nvidia"]["worker_starts"] == 1


def test_sixteen_gpus_at_10_ms_a_call_are_all_offered_at_the_default_settings(host, serve):
    gpus = linked(host, 16)
    host.nvml.set(lock_us=10_000, init_us=10**6)
    daemon = serve(interval=5, deadline=5, max_age=20)

    daemon.until(lambda view: view.offered == ids(gpus), blames_only(), timeout=60)
    view = daemon.after_polls(2, meanwhile=lambda view: view.offered == ids(gpus))

    assert view.probes["nvidia"]["worker_starts"] == 1


@pytest.mark.parametrize("from_memory", ["", FROM_MEMORY], ids=["all locked", "some from memory"])
def test_a_gpu_that_hangs_holding_the_lock_costs_no_gpu_that_waits_behind_it(
    host, serve, from_memory
):
    good = linked(host, 8)
    bad = good.pop(2).fail("lock", "nvmlDeviceGetUtilizationRates")
    host.nvml.set(lock_us=1000, from_memory=from_memory)

    view = serve().until(lambda view: view.offered == ids(good), blames_only(bad))

    assert view.codes(bad) == ["timed_out"]


def test_a_renumbering_while_a_gpu_holds_the_lock_costs_no_other_gpu(host, serve):
    first, bad, leaving, *rest = host.add_nvidia(6)
    host.nvml.set(lock_us=1000)
    good = ids([first, *rest])
    # One poll follows another, so the list changes in the middle of one.
    daemon = serve(interval="1ms")
    daemon.settled()
    bad.fail("lock")
    daemon.until(lambda view: view.codes(bad) == ["timed_out"])
    daemon.after_polls(1)

    leaving.unlist()

    view = daemon.until(lambda view: view.offered == good, lambda view: good <= view.offered)
    assert (view.codes(bad), view.codes(leaving)) == (["timed_out"], ["not_listed"])


def test_a_worker_left_behind_a_lock_makes_the_next_daemon_skip_only_the_gpu_at_fault(host, serve):
    bad, *good = host.add_nvidia(4)
    host.nvml.set(lock_us=100)
    first = serve()
    first.settled()
    (orphan,) = eventually(lambda: len(pids := first.workers()) == 1 and pids)
    bad.fail("lock")
    first.until(lambda view: view.codes(bad) == ["timed_out"])
    # A stopped process cannot end itself, and so stands in for one that cannot be killed.
    os.kill(orphan, signal.SIGSTOP)
    try:
        first.stop(signal.SIGKILL)

        view = serve().until(lambda view: view.offered == ids(good), blames_only(bad))
    finally:
        os.kill(orphan, signal.SIGKILL)

    assert "earlier worker" in view[bad]["reasons"][0]["message"]


def test_two_gpus_that_each_hold_the_lock_are_found_in_turn(host, serve):
    first, second, *good = linked(host, 6)
    host.nvml.set(lock_us=1000)
    daemon = serve()
    daemon.settled()

    first.values["fault"] = "lock"
    second.fail("lock")

    daemon.until(lambda view: view.offered == ids(good), lambda view: ids(good) <= view.offered)
    daemon.after_polls(1, meanwhile=lambda view: view.offered == ids(good))


def test_cards_that_are_slow_with_no_lock_are_read_side_by_side(host, serve):
    gpus = host.add_nvidia(16)
    host.nvml.set(delay_us=45_000)
    # One after another they would take twice this.
    daemon = serve(max_age="8s")

    daemon.until(lambda view: view.offered == ids(gpus), blames_only())
    daemon.after_polls(1, meanwhile=lambda view: view.offered == ids(gpus))


def test_a_fault_is_published_before_the_rest_of_the_poll_has_answered(host, serve):
    lost, good, slow = host.add_nvidia(3)
    daemon = serve(deadline="60s")
    daemon.settled()

    slow.values["fault"] = "hang"
    good.values["temperature"] = 55
    lost.fail(15)

    view = daemon.until(lambda view: view.codes(lost) == ["lost"])
    assert view.offered == ids([good, slow])
    daemon.until(lambda view: view[good]["readings"]["temperature_celsius"] == 55)


def test_after_one_deadline_the_first_map_holds_the_gpus_that_have_answered(host, serve):
    first, *_, last = linked(host, 8)
    host.nvml.set(lock_us=10_000)
    daemon = serve(deadline="1s")

    view = daemon.until(lambda view: first.id in view.offered)

    assert (view.state(), view.capacity["GPU"], view.codes(last)) == ("starting", 8, ["starting"])
    assert daemon.get("/readyz").status_code == 503


@pytest.mark.parametrize("frozen", ["daemon", "worker", "both"])
def test_a_freeze_in_mid_poll_makes_answers_stale_and_blames_nobody(host, serve, frozen):
    gpus = host.add_nvidia(4)
    host.nvml.set(lock_us=5000)
    daemon = serve(deadline=1, max_age=3)
    daemon.until(lambda view: view.offered == ids(gpus))
    eventually(lambda: len(daemon.workers()) == 1)
    pids = {"daemon": [daemon.process.pid], "worker": daemon.workers()}
    pids = pids.get(frozen, pids["daemon"] + pids["worker"])
    host.nvml.set(counted=1)
    eventually(lambda: any("Utilization" in name for _, name in host.nvml.calls("call")))

    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    try:
        frozen_at = time.monotonic()
        eventually(lambda: time.monotonic() > frozen_at + 4)
    finally:
        for pid in reversed(pids):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGCONT)

    daemon.after_polls(1)
    daemon.until(lambda view: view.offered == ids(gpus))
    states = {event["state"] for event in daemon.events()}
    assert not states & {"unhealthy", "timed_out"}
    assert ("stale" in states) == (frozen != "worker")


def test_what_changes_slowly_is_asked_in_rotation_and_links_in_one_call(host, serve):
    gpu, *_ = linked(host, 4, field165=2, fabric_state=3, pci={"current_link_width": 16})
    daemon = serve(interval="10ms")
    assert daemon.settled()[gpu]["readings"]["links_up"] == 18

    host.nvml.set(counted=1)
    daemon.after_polls(60)
    daemon.stop()

    calls = Counter(name.removeprefix("nvmlDeviceGet") for _, name in host.nvml.calls("call"))
    polls = calls["UtilizationRates"]
    assert calls["NvLinkState"] == 0
    assert 0 < calls["Name"] < calls["SramEccErrorStatus"] < polls / 3
    assert calls["FieldValues"] <= polls + 1
    # nvitop-exporter makes 17, and reads no health.
    assert calls.total() / polls < 17


@pytest.mark.parametrize("hears_xids", [True, False])
def test_links_that_take_a_call_each_are_asked_in_turns_where_xids_are_heard(
    host, serve, hears_xids
):
    (gpu,) = linked(host, 1, capability_major=8, event_types=0xB if hears_xids else 0)
    host.nvml.set(counted=1)
    daemon = serve(interval="10ms")
    daemon.after_polls(48)
    calls = Counter(name.removeprefix("nvmlDeviceGet") for _, name in host.nvml.calls("call"))

    gpu.set(links_down=1)

    assert (calls["NvLinkState"] < 3 * calls["UtilizationRates"]) == hears_xids
    assert daemon.after_polls(13).codes(gpu) == ["link_down"]


def test_an_xid_has_every_gpus_links_asked_at_once(host, serve):
    gpus = linked(host, 6, capability_major=8)
    daemon = serve(interval="10ms")
    daemon.after_polls(2)
    for gpu in gpus:
        gpu.set(links_down=1)

    gpus[0].announce(74)

    daemon.until(lambda view: "xid_74" in view[gpus[0]]["event_counts"])
    view = daemon.after_polls(1)
    assert all("link_down" in view.codes(gpu) for gpu in gpus)


def test_a_driver_without_the_field_values_gives_the_same_readings(host, show):
    (gpu,) = host.add_nvidia(ecc_corrected=4, remap_pending=1)
    batched = show()[gpu]

    host.nvml.set(few_fields=1)

    assert show()[gpu]["readings"] == batched["readings"]
    assert show().codes(gpu) == codes(batched) == ["remap_pending"]


def test_no_reading_in_rotation_is_older_than_max_age(host, serve):
    host.add_nvidia()
    host.nvml.set(counted=1)
    daemon = serve(interval="200ms", max_age="399ms")
    daemon.after_polls(4)
    daemon.stop()

    calls = Counter(name.removeprefix("nvmlDeviceGet") for _, name in host.nvml.calls("call"))
    assert calls["PersistenceMode"] >= calls["UtilizationRates"] - 1


def test_an_idle_cards_slow_link_is_not_remembered_into_a_job(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve(interval="20ms")
    daemon.settled()

    for _ in range(4):
        gpu.set(load=0, generation=1)
        daemon.until(lambda view: view[gpu]["readings"]["pcie_link_generation"] == 1)
        gpu.set(load=100, generation=5)
        daemon.after_polls(4)

    assert [event for event in daemon.events() if "pcie_slow" in event["codes"]] == []


def test_a_finding_that_stands_is_asked_in_every_poll(host, serve):
    (gpu,) = host.add_nvidia(sram_exceeded=1)
    host.nvml.set(counted=1)
    daemon = serve(interval="10ms")
    daemon.after_polls(12)
    assert daemon.view().codes(gpu) == ["sram_worn"]
    daemon.stop()

    calls = Counter(name for _, name in host.nvml.calls("call"))
    assert calls["nvmlDeviceGetSramEccErrorStatus"] >= calls["nvmlDeviceGetUtilizationRates"] - 1
