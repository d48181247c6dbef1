"""What the record holds after hours and weeks, on a manual clock."""

import pytest

from nodetally.api import Event
from nodetally.facts.stored import MAX_EVENTS, History
from nodetally.state.history import extended
from nodetally_probes.api import Condition, Finding, Process
from rig.engine import Bench

pytestmark = pytest.mark.anyio
DAY = 86400


def job(id, memory):
    return Process(id, memory, workload_kind="slurm", workload=str(id))


def totals(bench, *names):
    usage = bench.node.devices[0].usage
    return {own.workload.id: [getattr(own, name) for name in names] for own in usage}


async def run_for(bench, seconds, **report):
    bench.poll(**report)
    for _ in range(seconds // 5):
        await bench.clock.advance(5)
        bench.poll(**report)


async def test_jobs_share_time_load_and_energy_as_they_share_memory(tmp_path):
    bench = Bench(tmp_path)
    readings = {"utilization_ratio": 0.5, "power_watts": 400}

    await run_for(bench, 60, readings=readings, processes=(job(1, 30), job(2, 10)))
    await run_for(bench, 60, readings=readings, processes=(job(2, 10),))

    names = ("held_seconds", "busy_seconds", "memory_byte_seconds", "energy_joules")
    assert totals(bench, *names) == {"1": [45, 22.5, 1800, 18000], "2": [75, 37.5, 1200, 30000]}
    await run_for(bench, 300, readings=readings, processes=())
    assert totals(bench) == {}


async def test_time_without_readings_is_charged_to_nobody(tmp_path):
    bench = Bench(tmp_path, max_age="20s")
    bench.poll(processes=(job(1, 10),))

    await bench.clock.advance(120)
    bench.poll(processes=(job(1, 10),))

    assert totals(bench, "held_seconds", "busy_seconds") == {"1": [20, None]}


async def test_many_short_jobs_make_a_bounded_number_of_series(tmp_path):
    bench = Bench(tmp_path)

    for id in range(40):
        await run_for(bench, 5, processes=(job(id, 10),))

    assert list(totals(bench)) == list(map(str, range(24, 40)))


async def test_a_fault_counts_for_30_days(tmp_path):
    bench = Bench(tmp_path)

    for _ in range(3):
        await bench.clock.advance(10 * DAY)
        bench.poll()
        bench.poll(conditions=(Condition(Finding.RESET_REQUIRED),))
        await run_for(bench, 60)

    assert bench.codes == ["repeat_faults"]
    await bench.clock.advance(10 * DAY)
    bench.poll()
    assert (bench.codes, bench.node.devices[0].recent_faults) == ([], 2)


async def test_a_clock_that_was_set_forward_is_believed_once_it_has_stayed_so(tmp_path):
    bench = Bench(tmp_path)
    bench.poll(conditions=(Condition(Finding.RESET_REQUIRED),))
    await run_for(bench, 60)

    bench.clock.step = 31 * DAY

    await run_for(bench, 290)
    assert bench.node.devices[0].recent_faults == 1
    await run_for(bench, 20)
    assert bench.node.devices[0].recent_faults == 0


async def test_noise_never_pushes_out_a_fault_or_its_recovery():
    def event(subject, state, *codes):
        return Event("", "device", subject, state, "", codes)

    story = [event("a", "unhealthy", "xid_79"), event("a", "cleared"), event("a", "healthy")]
    history = extended(History(), story)

    for _ in range(MAX_EVENTS):
        history = extended(history, [event("a", "degraded", "thermal_slowdown"), story[-1]])

    assert (list(history.events[:3]), len(history.events)) == (story, MAX_EVENTS)


async def test_nor_does_noise_on_a_device_that_is_out():
    first = Event("first", "device", "a", "unhealthy", "", ("reset_required",))
    cool = Event("later", "device", "a", "unhealthy", "", ("reset_required",))
    hot = Event("later", "device", "a", "unhealthy", "", ("reset_required", "thermal_slowdown"))

    assert extended(History((first,)), [hot, cool] * MAX_EVENTS).events[0] == first
