"""The adapters under random faults and repairs, and restarts of the daemon."""

import os
import time

import pytest

from rig.chaos import BOUND, STEPS, Adapter, Chaos
from rig.daemon import eventually

only_in_long_form = pytest.mark.skipif("CHAOS_STEPS" not in os.environ, reason="for `make chaos`")


def test_the_slice_holds_no_dead_gpu_and_loses_no_good_one(api, dra_node, host, serve):
    chaos = Chaos(host, serve)
    gpus = [subject.card for subject in chaos.subjects]
    adapter = api.adapter(host, "--dra", "--taint")
    dra_node.comes_to_offer(*gpus)
    chaos.adapters["the slice"] = Adapter(lambda: set(dra_node.devices.values()))

    chaos.run(STEPS // 2)

    dra_node.comes_to_offer(*gpus)
    # The recovery of a GPU that has failed often is held back for up to 5 minutes.
    dra_node.comes_to("False", timeout=330)
    assert (dra_node.taints, adapter.poll(), "Traceback" in adapter.log) == ([], None, False)


def bout(chaos, adapter, count_drains):
    """Ray and Slurm drain a node whole, so each bout begins with one that takes work."""
    drains = count_drains()
    for _ in range(5):
        chaos.step(harmless=True)
    chaos.observe(adapter.delay)
    assert count_drains() == drains, "".join(chaos.recent)

    for _ in range(8):
        chaos.step()
    chaos.observe(BOUND + adapter.delay + 1)
    chaos.heal()


@only_in_long_form
def test_slurm_drains_for_every_fault_and_for_nothing_else(host, serve, cli, slurm):
    chaos = Chaos(host, serve)
    everything = {subject.card.uuid for subject in chaos.subjects}
    slurm.start(
        cli("export", "slurm", "--vendor=nvidia").stdout, "HealthCheckInterval=2", hooks=True
    )
    # The health check's interval and its own running time come on top.
    chaos.adapters["Slurm"] = adapter = Adapter(
        lambda: everything if slurm.state() == "idle none" else set(), 5, drains_whole_node=True
    )

    def count_drains():
        return (slurm.folder / "slurmctld.log").read_text().count("state set to DRAIN")

    for _ in range(STEPS // 60):
        bout(chaos, adapter, count_drains)
        slurm.comes_to("idle none")

    chaos.report()
    assert count_drains() > 0


@only_in_long_form
def test_ray_starts_no_task_on_a_dead_gpu_and_drains_for_nothing_else(host, serve, ray):
    chaos = Chaos(host, serve)
    uuids = [subject.card.uuid for subject in chaos.subjects[:6]]
    ray.start("--num-gpus=0", "--num-cpus=0", "--vendor=nvidia")
    ray.keep_busy(0.1)

    def at_work():
        """Ray gives a task an index while the node has every GPU, and else a UUID."""
        recently = time.time() - 0.2
        names = {name for at, name in ray.starts() if at > recently}
        return {uuids[int(name)] if name.isdecimal() else name for name in names}

    chaos.adapters["Ray"] = adapter = Adapter(at_work, drains_whole_node=True)

    followers = []

    def count_drains():
        return sum(follower.log.count("draining") for follower in followers)

    for _ in range(STEPS // 60):
        # A new one each time, or it would soon hold back every GPU as one that keeps failing.
        follower = ray.follow("--vendor=nvidia", "--drain-timeout=5s")
        followers.append(follower)
        eventually(lambda: at_work() == set(uuids), 90)
        bout(chaos, adapter, count_drains)
        # The last GPU is never broken, so nothing holds it back.
        eventually(lambda: uuids[-1] in at_work(), 90)
        follower.terminate()
        assert (follower.wait(60), "Traceback" in follower.log) == (0, False), follower.log

    chaos.report()
    assert count_drains() > 0
