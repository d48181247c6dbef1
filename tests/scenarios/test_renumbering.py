"""The library's indexes shift while a device is bad, and the blame must stay with that device."""

import contextlib

import pytest

from rig.daemon import eventually

pytestmark = pytest.mark.long


@contextlib.contextmanager
def after_the_count(host):
    """Hold the worker between counting the GPUs and reading the first."""
    call = "nvmlSystemGetDriverVersion"
    host.nvml.set(counted=1, **{f"fault.{call}": "hang"})
    eventually(lambda: call in (name for _, name in host.nvml.calls("call")))
    yield
    host.nvml.set(counted=0, **{f"fault.{call}": None})


def ever_blamed(daemon):
    """From the history, which misses no withdrawal however short."""
    blame = {"crashed", "timed_out"}
    return {event["subject"] for event in daemon.events() if blame & set(event["codes"])}


def test_a_gpu_that_comes_back_and_crashes_costs_not_the_one_whose_index_it_takes(host, serve):
    bad, *good = host.add_nvidia(3)
    bad.unplug()
    daemon = serve(deadline=10)
    daemon.settled()

    with after_the_count(host):
        bad.fail("crash").plug()

    view = daemon.until(lambda view: view.gpus == (2, 3) and view.codes(bad) == ["crashed"])
    assert (view.offered, ever_blamed(daemon)) == ({gpu.id for gpu in good}, {bad.id})


@pytest.mark.parametrize(("fault", "code"), [("crash", "crashed"), ("lock", "timed_out")])
def test_a_suspect_that_moves_during_a_poll_costs_not_its_neighbour(host, serve, fault, code):
    late, bad, *_ = host.add_nvidia(4)
    late.unplug()
    daemon = serve(deadline=3)
    daemon.settled()
    bad.fail(fault)
    daemon.until(lambda view: view.codes(bad) == [code])
    daemon.after_polls(1)

    with after_the_count(host):
        late.plug()

    view = daemon.until(lambda view: view.gpus == (3, 4) and late.id in view.offered)
    assert (view.codes(bad), ever_blamed(daemon)) == ([code], {bad.id})


def test_news_of_a_crash_does_not_wait_for_a_worker_that_is_slow_to_open(host, serve):
    bad, good = host.add_nvidia(2)
    daemon = serve(init_deadline="5m", max_age="5m")
    daemon.settled()
    host.nvml.fail("hang", "nvmlInitWithFlags")

    bad.fail("crash")

    assert daemon.until(lambda view: view.codes(bad) == ["crashed"]).offered == {good.id}


@pytest.mark.parametrize("stalled", [1, 2], ids=["its neighbour", "a GPU further on"])
def test_a_gpu_that_stalls_as_another_leaves_the_list_is_not_taken_for_that_one(
    host, serve, stalled
):
    gpus = host.add_nvidia(4)
    leaving, slow = gpus[0], gpus[stalled]
    daemon = serve(grace="1h")
    daemon.settled()

    with after_the_count(host):
        leaving.unlist()
        slow.fail("hang")

    view = daemon.until(lambda view: any("timed_out" in view.codes(gpu) for gpu in gpus))
    assert view[leaving]["verdict"] == ("unknown" if stalled == 1 else "faulty")
    slow.repair()
    view = daemon.until(lambda view: view.gpus == (3, 4) and view.codes(leaving) == ["not_listed"])
    assert view[slow]["recent_faults"] == 0
