"""Sources in, one store, followers out. No test here sleeps."""

import asyncio

import pytest

from nodetally.api import Health
from nodetally.facts.faults import Fault, Findings
from nodetally.facts.vendors import VendorReport
from nodetally.outputs.check import Status, check_node
from nodetally_probes.api import Condition, DeviceEvent, Finding, Identity
from rig.engine import Bench

pytestmark = pytest.mark.anyio


PORT_DOWN = Findings((Fault("port_down", "it has gone", "port 1"),))


def codes(bench):
    return [reason.code for reason in bench.node.reasons]


async def test_a_follower_hears_of_data_going_stale_though_nobody_reads(tmp_path):
    bench, seen = Bench(tmp_path, max_age=20), []

    async def follow():
        async for node in bench.store.follow():
            seen.append(node.devices[0].health)

    async with bench.running(follow()):
        await bench.clock.advance(19.9)
        assert set(seen) == {Health.HEALTHY}
        await bench.clock.advance(0.2)
        assert seen[-1] is Health.UNKNOWN


async def test_a_read_after_a_freeze_is_stale_before_any_timer_has_fired(tmp_path):
    bench = Bench(tmp_path, max_age=20)
    bench.clock.seconds += 20
    assert bench.codes == ["stale"]


async def test_stale_data_hides_no_fault(tmp_path):
    bench = Bench(tmp_path, max_age=20)
    bench.poll(conditions=(Condition(Finding.REMAP_FAILED), Condition(Finding.PERMISSION_LIMITED)))

    await bench.clock.advance(21)

    assert (bench.codes, check_node(bench.node).status) == (["remap_failed", "stale"], Status.NO)


async def test_a_request_that_was_read_before_an_xid_is_no_evidence_of_its_end(tmp_path):
    bench = Bench(tmp_path, recovery_polls=0)
    await bench.clock.advance(5)
    bench.poll(conditions=(Condition(Finding.RESET_REQUIRED),))
    await bench.clock.advance(4)

    bench.nvidia.publish(DeviceEvent(Identity("GPU-1"), "xid_95"))
    await bench.clock.advance(1)
    bench.poll()

    assert bench.codes == ["xid_95"]


async def test_a_slow_follower_holds_up_nothing_and_skips_to_the_latest(tmp_path):
    bench, seen, go_on = Bench(tmp_path), [], asyncio.Event()

    async def follow():
        async for node in bench.store.follow():
            seen.append(node.devices[0].readings["temperature_celsius"])
            await go_on.wait()

    async with bench.running(follow()):
        for degrees in (40, 50, 60):
            bench.poll(readings={"temperature_celsius": degrees})
            await bench.clock.advance()
            assert bench.node.devices[0].readings["temperature_celsius"] == degrees
        go_on.set()
        await bench.clock.advance()
    assert seen == [None, 60]


async def test_a_follower_that_fails_is_a_warning_until_it_has_run_calmly(tmp_path):
    bench, failures = Bench(tmp_path, interval=5, max_age=999), [OSError("full")]

    async def follow():
        async for _ in bench.store.follow():
            if failures:
                raise failures.pop()

    async with bench.running(bench.engine.supervise("exporting", follow)) as engine:
        assert bench.node.warnings == (
            "exporting has failed, and is started again: OSError('full')",
        )
        assert bench.node.resources.allocatable["GPU"] == 1
        await bench.clock.advance(21)
        assert (bench.node.warnings, engine.done()) == ((), False)


async def test_a_source_that_fails_restarts_alone_and_its_findings_stand(tmp_path):
    bench = Bench(tmp_path, interval=5)
    async with bench.running():
        bench.extra.publish(PORT_DOWN)
        bench.extra.errors.put_nowait(KeyError("port"))
        await bench.clock.advance(5)
        assert (bench.extra.starts, bench.nvidia.starts) == (2, 1)
        assert "the source extra has failed" in bench.node.warnings[0]
        assert codes(bench) == ["port_down"]


async def test_a_finding_clears_only_when_it_is_evaluated_even_after_a_restart(tmp_path):
    Bench(tmp_path).extra.publish(PORT_DOWN)
    bench = Bench(tmp_path)
    assert codes(bench) == ["port_down"]
    bench.extra.publish(Findings(unchecked=frozenset({("port_down", "port 1")})))
    assert codes(bench) == ["port_down"]
    bench.extra.publish(Findings())
    assert codes(bench) == []


@pytest.mark.parametrize(
    ("effect", "offered", "status"),
    [
        ("degraded", {"CPU": 8, "GPU": 1}, Status.FINE),
        ("unhealthy", {"CPU": 0, "GPU": 0}, Status.NO),
    ],
)
async def test_a_fault_of_the_node_itself(tmp_path, effect, offered, status):
    bench = Bench(tmp_path, policy={"port_down": effect})
    bench.extra.publish(PORT_DOWN)
    node = bench.node
    assert (node.health, [reason.code for reason in node.reasons]) == (effect, ["port_down"])
    assert node.devices[0].health is Health.HEALTHY
    assert offered.items() <= node.resources.allocatable.items()
    assert check_node(node).status is status


async def test_a_merge_that_fails_ends_the_engine_rather_than_serve_an_old_map(tmp_path):
    bench = Bench(tmp_path)
    async with bench.running() as engine:
        bench.extra.publish(VendorReport())  # No vendor has this name.
        assert bench.node is None
        with pytest.raises(ExceptionGroup) as raised:
            await engine
        assert raised.group_contains(KeyError)


async def test_a_source_that_fails_in_a_single_look_costs_only_a_warning(tmp_path):
    bench = Bench(tmp_path)
    bench.extra.errors.put_nowait(KeyError("port"))
    bench.extra.poll = bench.extra.run

    await bench.engine.poll()

    assert bench.node.warnings == ("the source extra has failed: KeyError('port')",)
    assert bench.node.resources.allocatable["GPU"] == 1
