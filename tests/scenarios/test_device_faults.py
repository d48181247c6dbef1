"""One device fails, and the others must not notice."""

import os
import signal

import pytest

from rig.daemon import eventually, exists


def ids(cards):
    return {card.id for card in cards}


def all_offered(cards):
    return lambda view: ids(cards) <= view.offered


def readings_move(daemon, cards, meanwhile, degrees=55):
    for card in cards:
        card.set(temperature=degrees)
    daemon.until(
        lambda view: all(view[c]["readings"]["temperature_celsius"] == degrees for c in cards),
        meanwhile,
    )


@pytest.mark.parametrize(
    ("vendor", "fault", "function", "code"),
    [
        ("nvidia", 15, None, "lost"),
        ("nvidia", 999, None, "lost"),
        ("nvidia", 16, "nvmlDeviceGetUtilizationRates", "reset_required"),
        ("nvidia", "hang", None, "timed_out"),
        pytest.param(
            "nvidia", "wedge", "nvmlDeviceGetFieldValues", "timed_out", marks=pytest.mark.long
        ),
        ("nvidia", "lock", "nvmlDeviceGetUtilizationRates", "timed_out"),
        ("nvidia", "crash", None, "crashed"),
        ("metax", 4, None, "lost"),
        ("metax", "hang", "mxSmlGetMemoryInfo", "timed_out"),
        ("metax", "crash", None, "crashed"),
    ],
)
def test_one_bad_device_keeps_its_name_costs_no_other_and_recovers(
    host, serve, vendor, fault, function, code
):
    cards = {"nvidia": host.add_nvidia(4), "metax": host.add_metax(4)}
    bad = cards[vendor][1]
    good = [card for card in cards["nvidia"] + cards["metax"] if card is not bad]
    daemon = serve()
    before = daemon.until(lambda view: view.gpus == (8, 8))

    bad.fail(fault, function)
    view = daemon.until(lambda view: bad.id not in view.offered, all_offered(good))

    assert (view.gpus, view.codes(bad)) == ((7, 8), [code])
    view = daemon.until(lambda view: view[bad]["verdict"] == "faulty", all_offered(good))
    assert (view[bad]["health"], view[bad]["own_fault"]) == ("unhealthy", True)
    assert (view.gpus, view.codes(bad)) == ((7, 8), [code])
    for field in ("uuid", "type", "product", "memory_bytes"):
        assert view[bad][field] == before[bad][field]
    assert daemon.metric("device_power_watts", device=bad.id) is None
    assert daemon.get("/readyz").status_code == 200

    def steady(view):
        return view.offered == ids(good)

    readings_move(daemon, good, steady)
    # A worker that hung on an NVIDIA GPU first listens for ten deadlines, or until it is free.
    if (vendor, code) != ("nvidia", "timed_out") or fault == "wedge":
        starts = view.probes[vendor]["worker_starts"]
        daemon.until(lambda view: view.probes[vendor]["worker_starts"] >= starts + 2, steady, 60)
    bad.repair()
    daemon.until(lambda view: view.gpus == (8, 8), all_offered(good))


@pytest.mark.parametrize("fault", [15, "hang", "crash"])
@pytest.mark.parametrize("vendor", ["nvidia", "metax"])
def test_a_device_that_is_bad_from_the_start_is_named_by_its_address(host, show, vendor, fault):
    cards = getattr(host, f"add_{vendor}")(4)
    bad = cards.pop(2).fail(fault)

    view = show(deadline=1)

    # A command that looks once cannot wait for `grace`, so a silence stays a suspicion.
    health = "unknown" if fault == "hang" else "unhealthy"
    assert (view.offered, view.gpus, view[bad]["health"]) == (ids(cards), (3, 4), health)


def test_a_device_that_hangs_after_giving_its_name_keeps_it(host, show):
    bad, _ = host.add_nvidia(2)
    bad.fail("hang", "nvmlDeviceGetUtilizationRates")

    device = show(deadline=1)[bad]

    assert (device["uuid"], device["type"]) == (bad.uuid, "H100")


@pytest.mark.parametrize("hung", [(0, 3, 5), (6, 7)])
@pytest.mark.long
def test_several_hung_devices_are_all_found_in_one_round(host, serve, hung):
    gpus = host.add_nvidia(8)
    good = [gpu for index, gpu in enumerate(gpus) if index not in hung]
    daemon = serve()
    daemon.settled()

    for index in hung:
        gpus[index].values["fault"] = "hang"
    host.nvml.save()

    view = daemon.until(lambda view: view.offered == ids(good), all_offered(good))
    assert view.probes["nvidia"]["worker_starts"] == 1


def test_a_crash_beside_a_hang_is_charged_to_the_right_devices(host, show):
    gpus = host.add_nvidia(4)
    gpus[0].fail("hang")
    gpus[2].fail("crash")

    view = show(deadline=1)

    assert [view.codes(gpu) for gpu in gpus] == [["timed_out"], [], ["crashed"], []]


def test_a_suspect_is_skipped_and_retried_without_attaching_the_others(host, serve):
    bad, good = host.add_nvidia(2, traced=1)
    host.nvml.set(lists_unattached=1)
    bad.fail("crash", "nvmlDeviceGetName")
    daemon = serve()
    daemon.until(lambda view: view.probes["nvidia"]["worker_starts"] >= 4)

    touched = {}
    for pid, key in host.nvml.calls("attach"):
        touched.setdefault(pid, set()).add(key)
    assert {frozenset(keys) for keys in touched.values()} == {
        frozenset([c.key]) for c in (bad, good)
    }
    assert {mode for _, mode in host.nvml.calls("init")[1:]} == {"no-attach"}


def test_a_suspect_stays_out_when_indexes_shift(host, serve):
    gone, bad, good = host.add_nvidia(3)
    daemon = serve()
    daemon.settled()
    bad.fail("hang")
    daemon.until(lambda view: view.codes(bad) == ["timed_out"])

    gone.unplug()

    view = daemon.until(
        lambda view: view.codes(gone) == ["missing"] and view.codes(bad) == ["timed_out"],
        lambda view: good.id in view.offered and bad.id not in view.offered,
    )
    assert view[bad]["uuid"] == bad.uuid


def test_indexes_that_shift_during_a_hang_cost_no_good_device(host, serve):
    first, late, bad, last = host.add_nvidia(4, traced=1)
    late.unplug()
    daemon = serve(deadline=3)
    daemon.settled()
    bad.fail("hang", "nvmlDeviceGetHandleByIndex_v2")
    seen = len(host.nvml.calls("attach"))
    eventually(lambda: len(host.nvml.calls("attach")) >= seen + 4)

    late.plug()

    daemon.until(lambda view: view.offered == ids([first, late, last]), all_offered([first, last]))


@pytest.mark.long
def test_a_worker_killed_from_outside_costs_no_device(host, serve):
    gpus = host.add_nvidia(4)
    host.nvml.set(delay_us=500)
    daemon = serve()
    daemon.settled()

    for degrees in (40, 41, 42):
        for pid in eventually(daemon.workers):
            os.kill(pid, signal.SIGKILL)
        readings_move(daemon, gpus, all_offered(gpus), degrees)


def test_a_device_that_came_back_is_offered_only_after_good_polls(host, serve):
    bad, _ = host.add_nvidia(2)
    daemon = serve(recovery_polls=20)
    daemon.settled()
    bad.fail(15)
    polls = daemon.until(lambda view: view.codes(bad) == ["lost"]).probes["nvidia"]["polls"]

    bad.repair()

    daemon.until(lambda view: view.codes(bad) == ["recovering"])
    assert daemon.until(lambda view: view.gpus == (2, 2)).probes["nvidia"]["polls"] >= polls + 20


def test_a_lost_device_that_is_excluded_keeps_no_worker_busy(host, serve):
    lost, _ = host.add_nvidia(2)
    lost.fail(15)
    daemon = serve(exclude=lost.id)
    daemon.settled()

    view = daemon.after_polls(10)

    assert (view.gpus, view.probes["nvidia"]["worker_starts"]) == ((1, 1), 1)


def test_a_count_that_flaps_gives_a_steady_map(host, serve):
    *good, flapping = host.add_nvidia(4)
    daemon = serve(recovery_polls=50)
    daemon.settled()
    flapping.unlist()
    steady = daemon.until(lambda view: view.gpus == (3, 4)).resources

    for change, code in [(flapping.relist, "recovering"), (flapping.unlist, "not_listed")] * 2:
        change()
        daemon.until(
            lambda view, code=code: view.codes(flapping) == [code],
            lambda view: view.resources == steady and view.offered == ids(good),
        )


@pytest.mark.parametrize(
    ("garbage", "field"),
    [
        ({"temperature": 2**31 - 1}, "temperature_celsius"),
        ({"load": 250}, "utilization_ratio"),
        ({"power_mw": 2**32 - 1}, "power_watts"),
        ({"used": 2**40}, "memory_used_bytes"),
        ({"memory": 2**64 - 1}, "memory_total_bytes"),
        ({"ecc_uncorrected": 2**64 - 1}, "ecc_uncorrected_errors"),
    ],
)
def test_an_impossible_reading_costs_that_field_and_is_counted(host, show, garbage, field):
    (gpu,) = host.add_nvidia(**garbage)

    view = show()

    assert (view[gpu]["health"], view[gpu]["readings"][field]) == ("healthy", None)
    assert view[gpu]["readings"]["clock_hertz"] == 1_980_000_000
    assert view.probes["nvidia"]["discarded"] > 0


def test_an_absurd_count_is_a_failure_and_not_a_million_devices(host, show):
    host.add_nvidia(2)
    host.nvml.set(claimed_count=10**6)

    view = show()

    assert (view.state(), view.gpus) == ("failed", (0, 2))


def test_repeated_names_never_make_repeated_series(host, serve):
    first, second, third = host.add_nvidia(3)
    second.set(uuid=first.uuid)
    third.set(name='evil"} 1\nfake_metric{a="\\\r\x1b[2J', bus_id="junk")
    daemon = serve()

    assert daemon.settled().gpus == (3, 3)

    series = [(s.name, *sorted(s.labels.items())) for s in daemon.samples()]
    assert len(series) == len(set(series))
    escaped = r'evil"} 1\nfake_metric{a="\\r\x1b[2J'
    assert daemon.metric("device_info", device=third.id, product=escaped) == 1
    for path in ("/metrics", "/metrics/dcgm"):
        assert all(text.isprintable() for s in daemon.samples(path) for text in s.labels.values())


@pytest.mark.parametrize(
    "noise",
    [b"not json\n", b'{"kind":"answered","slot":7}\n', b"\xff\x00 no newline", b"x" * (3 << 20)],
    ids=["text", "shape", "bytes", "endless"],
)
@pytest.mark.long
def test_garbage_from_a_worker_costs_at_most_a_report_and_is_counted(host, serve, noise):
    gpus = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    eventually(lambda: len(daemon.workers()) == 1)
    (worker,) = daemon.workers()
    folder = f"/proc/{worker}/fd"
    standard = {os.path.realpath(f"{folder}/{number}") for number in (0, 2)}
    (protocol,) = (
        path
        for name in os.listdir(folder)
        if (target := os.path.realpath(path := f"{folder}/{name}")).count("pipe:")
        and target not in standard
    )

    with open(protocol, "wb") as pipe:
        pipe.write(noise)

    readings_move(daemon, gpus, all_offered(gpus))
    assert daemon.metric("probe_discarded_total", probe="nvidia") >= 1
    assert exists(daemon.process.pid)


def test_a_sleeping_gpu_is_not_woken_and_stays_on_offer(host, serve):
    (gpu,) = host.add_nvidia(traced=1)
    daemon = serve()
    daemon.settled()
    host.write(f"{host.function(gpu.id)}/power/runtime_status", "suspended")
    view = daemon.until(lambda view: view.codes(gpu) == ["asleep"])
    touches = len(host.nvml.calls("attach"))

    daemon.after_polls(3)

    assert len(host.nvml.calls("attach")) == touches
    assert (view.gpus, view[gpu]["readings"]["power_watts"]) == ((1, 1), None)
    assert view[gpu]["memory_bytes"] == gpu.values["memory"]


@pytest.mark.long
def test_a_first_gpu_that_holds_a_slow_librarys_lock_costs_no_other(host, serve):
    bad, *good = host.add_nvidia(8)
    host.nvml.set(delay_us=5000)
    daemon = serve()
    daemon.settled()
    daemon.after_polls(1)

    bad.fail("lock", "nvmlDeviceGetHandleByIndex_v2")

    daemon.until(lambda view: view.codes(bad) == ["timed_out"], all_offered(good))
    daemon.after_polls(1, meanwhile=all_offered(good))


def test_a_successor_that_hangs_as_it_opens_holds_up_no_poll(host, serve):
    lost, good = host.add_nvidia(2)
    daemon = serve(deadline="60s")
    starts = daemon.settled().probes["nvidia"]["worker_starts"]
    host.nvml.fail("hang", "nvmlInitWithFlags")

    lost.fail(15)

    daemon.until(lambda view: view.probes["nvidia"]["worker_starts"] > starts)
    readings_move(daemon, [good], all_offered([good]))


@pytest.mark.parametrize(
    ("query", "code", "reason"),
    [("nvmlDeviceGetMaxMigDeviceCount", 999, "read_failed"), (None, 4, "access_denied")],
)
def test_a_gpu_whose_queries_fail_is_not_healthy_for_lack_of_bad_news(
    host, show, query, code, reason
):
    bad, _ = host.add_nvidia(2)
    bad.split({0: "1g.10gb"})
    bad.fail(code, query).fail("none", "nvmlDeviceGetHandleByIndex_v2")

    assert show().codes(bad) == [reason]


@pytest.mark.parametrize("news", ["a person acts", "the bus changes"])
@pytest.mark.long
def test_a_lost_gpu_has_the_library_opened_ever_more_rarely_until(host, serve, cli, news):
    lost, _ = host.add_nvidia(2)
    lost.fail(15)
    daemon = serve(interval="200ms")

    def starts(view):
        return view.probes["nvidia"]["worker_starts"]

    # The waits so far come to 31 polls, and the next is 32.
    before = daemon.until(lambda view: starts(view) == 7, timeout=60).probes["nvidia"]["polls"]
    assert before > 25
    assert starts(daemon.after_polls(3)) == 7

    if news == "a person acts":
        cli("clear", lost.id)
    else:
        host.add_function(host.new_address(), 0x10DE, 0x2330, 0x030200, "vfio-pci")

    assert daemon.until(lambda view: starts(view) > 7).probes["nvidia"]["polls"] < before + 25
