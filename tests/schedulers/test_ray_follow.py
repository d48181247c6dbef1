"""`ray-start --follow`, against real Ray."""

import os
import signal

from rig.daemon import eventually, exists
from rig.ray import Task


def test_a_dead_gpu_gets_no_new_task_and_returns_after_clear(host, serve, cli, ray):
    dead, *good = host.add_nvidia(4)
    serve().settled()
    follower = ray.follow()
    ray.has_gpus(4)
    on = {task.device: task for task in ray.run(4)}
    assert on.pop("0").finish() == "finished"

    dead.announce(79)
    assert "xid 79" in follower.says("draining, for at most 600s").lower()
    eventually(lambda: ray.ask("is_draining()"))

    # The dead GPU is free, so Ray would give it to the first of these.
    later = [Task(ray) for _ in range(3)]
    assert later[0].outcome(3) == "not ended"
    assert [task.device for task in later] == [None] * 3
    assert [task.finish() for task in on.values()] == ["finished"] * 3
    eventually(lambda: all(task.device for task in later), 90)
    assert {task.device for task in later} == {gpu.uuid for gpu in good}
    assert ray.ask("gpus()") == 3

    assert cli("clear", dead.id).exit_code == 0
    follower.says("joins anew once it is idle")
    assert (later[0].outcome(3), ray.ask("gpus()")) == ("not ended", 3)
    assert [task.finish() for task in later] == ["finished"] * 3
    ray.has_gpus(4)

    # SIGTERM drains too, and then leaves nothing behind.
    (last,) = ray.run(1)
    follower.terminate()
    follower.says("told to stop")
    assert (last.outcome(2), follower.poll()) == ("not ended", None)
    # A head that loses its raylet still holds the cluster's state, and is left alone.
    os.kill(raylet := ray.raylet_of_head(), signal.SIGTERM)
    eventually(lambda: not exists(raylet))
    last.file.with_suffix(".release").touch()
    assert follower.wait(60) == 0
    assert "the head has ended" not in follower.log
    assert ray.processes() == set()


def test_only_a_known_fault_sets_a_time_limit(host, serve, cli, ray):
    first, second = host.add_nvidia(2)
    ray.start("--num-gpus=0", "--num-cpus=0", "--local")
    ray.wrap_launcher()
    daemon = serve()
    follower = ray.follow("--drain-timeout=1s")
    (task,) = ray.run(1)
    nodes = ray.ask("node_ids()")

    # Neither a daemon that is away nor a GPU that is only degraded drains the node.
    daemon.stop()
    follower.says("nothing is changed")
    first.set(throttle=0x40)
    daemon = serve(listen=f"127.0.0.1:{daemon.port}")
    daemon.until(lambda view: view[first]["health"] == "degraded")
    follower.says("the daemon answers")
    assert ray.run(1)[0].finish() == "finished"
    assert (ray.ask("node_ids()"), "draining" in follower.log) == (nodes, False)

    cli("cordon", "--reason", "new fans")
    assert "new fans" in follower.says("draining, with no time limit")
    assert task.outcome(3) == "not ended"
    assert task.finish() == "finished"
    follower.says("waiting: the node is cordoned")
    ray.has_gpus(0)

    cli("uncordon")
    (task,) = ray.run(1, child=True)
    assert exists(task.child)
    first.fail(15)
    second.fail(15)
    assert task.outcome() == "failed"
    follower.says("waiting, with nothing to offer")
    assert not exists(task.child)
    # Behind a wrapper, Ray asks the first card for its type, and so needs that one.
    first.repair()
    assert ray.run(1)[0].device == first.uuid


def test_a_task_outlives_a_stall_a_fault_that_has_gone_and_a_fault_of_the_driver(host, serve, ray):
    gpu, _ = host.add_nvidia(2)
    daemon = serve(grace="1h")
    follower = ray.follow("--drain-timeout=8s")
    (task,) = ray.run(1)

    host.nvml.fail("hang")
    daemon.until(lambda view: view.verdict == "unknown")
    assert task.outcome(2) == "not ended"
    host.nvml.repair()
    daemon.until(lambda view: view.verdict == "fine")
    assert "draining" not in follower.log

    gpu.fail(15)
    follower.says("draining, for at most 8s")
    gpu.repair()
    follower.says("the fault has gone")
    eventually(lambda: ray.ask("seconds_to_deadline()") > 300 * 86400)
    host.nvml.fail(18)
    assert (task.outcome(10), task.finish()) == ("not ended", "finished")


def test_a_cordon_sets_no_near_deadline_and_a_failed_request_is_made_again(host, serve, cli, ray):
    host.add_nvidia()
    serve().settled()
    calls = ray.folder / "drains"
    ray.intercept_drains(
        f'echo "$@" >>{calls}; [ $(wc -l <{calls}) != 1 ] || {{ echo no route; exit 1; }}'
    )
    follower = ray.follow()
    (task,) = ray.run(1)

    cli("cordon")

    follower.says("drain-node has failed, and is tried again: no route")
    # The third request shows that the second has ended.
    eventually(lambda: len(calls.read_text().splitlines()) >= 3, 60)
    assert ray.ask("seconds_to_deadline()") > 300 * 86400
    assert (task.finish(), follower.log.count("drain-node has failed")) == ("finished", 1)


def test_unenforced_ray_gets_every_gpu_and_keeps_them(host, serve, cli, ray):
    first, second = host.add_nvidia(2)
    first.set(remap_failed=1)
    serve(enforce=False).settled()
    follower = ray.follow("--drain-timeout=1s")
    ray.has_gpus(2)
    nodes = ray.ask("node_ids()")

    second.announce(79)
    cli("cordon")

    follower.says("this would drain the node")
    assert [task.finish() for task in ray.run(2)] == ["finished"] * 2
    assert (ray.ask("node_ids()"), "draining" in follower.log) == (nodes, False)


def test_arguments_that_ray_refuses_end_the_command(host, serve, ray):
    host.add_nvidia()
    serve().settled()

    follower = ray.launch("--follow", "--no-such-flag")

    assert follower.wait(60) == 2
    assert "--no-such-flag" in follower.log
