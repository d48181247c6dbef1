"""What the adapters decide, given the real daemon's answers and times of the test's choosing."""

import json
import os
import signal
from dataclasses import replace
from datetime import UTC, datetime, timedelta
from functools import partial

import pytest

from nodetally.api import CannotTellError, Node, ProbeState, RefusedError, Verdict, wire
from nodetally.outputs import kubernetes, ray
from nodetally.schedulers.kubernetes import patches
from nodetally.schedulers.kubernetes.goal import Goal, Goals
from nodetally.schedulers.ray.policy import Planner, cause_to_leave
from nodetally.schedulers.slurm.gres import read_gres
from rig.daemon import COMMAND
from rig.programs import running as started

pytestmark = pytest.mark.long


@pytest.fixture
def look(cli):
    return lambda **settings: wire.parse(cli("show", "--json", **settings).stdout_bytes, Node)


def test_a_flapping_gpu_must_stay_good_for_ever_longer_before_it_joins_ray(host, look):
    flapping, _ = host.add_nvidia(2)
    good = look()
    flapping.fail(15)
    bad = look()
    planner, now, waits = Planner(ray.plan, ray.RayNode()), 0, []

    for _ in range(4):
        planner.observe(bad, now)
        repaired = now
        planner.observe(good, now)
        while planner.plan(good, now).resources["GPU"] == 1:
            now += 10
        waits.append(now - repaired)

    assert waits == [0, 30, 120, 600]
    planner.observe(bad, now := now + 86400)
    planner.observe(good, now)
    assert planner.plan(good, now).resources["GPU"] == 2


def test_a_ray_node_leaves_only_for_a_device_that_it_hands_out(host, look):
    (h100,), (l4,) = host.add_nvidia(), host.add_nvidia(name="NVIDIA L4")
    running = ray.plan(look(), type="H100")

    l4.fail(15)
    h100.set(throttle=0x40)
    assert cause_to_leave(look(), running).verdict is Verdict.FINE
    host.nvml.uninstall()
    assert cause_to_leave(look(), running).verdict is Verdict.FAULTY


def test_a_ray_node_with_fewer_gpus_than_the_host_answers_only_for_those(host, look):
    gpus = host.add_nvidia(4)
    planner = Planner(ray.plan, ray.RayNode({"GPU": 2, "mine": 5}))
    running = planner.plan(look(), 0)

    gpus[3].fail(15)
    assert cause_to_leave(look(), running).verdict is Verdict.FINE
    gpus[0].fail(15)
    node = look()
    assert cause_to_leave(node, running).verdict is Verdict.FAULTY
    plan = planner.plan(node, 0)
    assert (plan.resources["GPU"], plan.resources["mine"]) == (2, 5)
    assert plan.env["CUDA_VISIBLE_DEVICES"] == f"{gpus[1].uuid},{gpus[2].uuid}"

    for asked, given in [(0, 0), (1, 1), (9, 2)]:
        planner = Planner(ray.plan, ray.RayNode({"GPU": asked}))
        plan = planner.plan(node, 0)
        assert (plan.resources["GPU"], len(plan.devices)) == (given, given)
        assert planner.wants_devices(node) == bool(asked)


def test_a_type_is_refused_only_once_every_card_has_given_its_name(host, look):
    gpu, _ = host.add_nvidia(2)
    planner = Planner(partial(ray.plan, type="L4"), ray.RayNode())

    with pytest.raises(RefusedError):
        planner.plan(look(), 0)
    gpu.fail(15)
    with pytest.raises(CannotTellError):
        planner.plan(look(), 0)


def test_a_follower_waits_out_a_broken_driver_and_under_nohup_a_hangup(host, serve):
    host.add_nvidia()
    host.nvml.uninstall()
    serve().settled()
    (stand_in := host.folder / "ray").write_text("#!/bin/sh\nexec sleep 600\n")
    stand_in.chmod(0o755)
    env = host.environment(PATH=f"{host.folder}{os.pathsep}{os.environ['PATH']}")
    command = ["nohup", *COMMAND, "ray-start", "--follow", "--type=H100"]

    with started(host.folder / "follower.log", *command, env=env) as follower:
        follower.says("waiting for a driver")
        follower.send_signal(signal.SIGHUP)
        host.nvml.install()
        follower.says("joining with")


def test_a_resource_that_is_new_is_published_while_a_probe_starts(host, serve):
    def after_a_start():
        (daemon := serve()).settled()
        node = wire.parse(daemon.get("/v1/node").content, Node)
        daemon.stop()
        return node

    goals = Goals()
    goals.next(after_a_start(), "", 0)
    host.add_nvidia()
    node = after_a_start()
    probes = (replace(p, state=ProbeState.STARTING) if p.name == "amd" else p for p in node.probes)

    known = goals.next(replace(node, probes=tuple(probes)), "", 1).node

    assert kubernetes.labels(known)["nodetally/gpu-milli"] == "1000"


def test_a_partition_that_has_gone_is_a_fault_only_if_its_card_has_one(host, look):
    (gpu,) = host.add_nvidia()
    gpu.split({0: "3g.40gb"})
    running = ray.plan(look())

    gpu.split({0: "3g.40gb"})
    assert cause_to_leave(look(), running).verdict is Verdict.HELD
    gpu.fail(15)
    assert cause_to_leave(look(), running).verdict is Verdict.FAULTY


def test_the_condition_is_unknown_after_two_minutes_and_all_else_stays(host, look):
    host.add_nvidia()[0].fail(15)
    goals = Goals()

    assert goals.next(look(), "", 0).condition.status == "True"
    assert goals.next(None, "no answer", 10) == Goal()
    assert goals.next(None, "no answer", 129) == Goal()
    assert goals.next(None, "no answer", 130) == Goal(None, ("Unknown", "CannotTell", "no answer"))


def test_a_condition_is_written_again_only_as_a_heartbeat():
    now, wanted = datetime(2026, 1, 1, tzinfo=UTC), patches.NodeCondition("False", "Fine", "fine")
    found = {"metadata": {}} | patches.status_patch({"metadata": {}}, None, None, wanted, now)

    def after(minutes):
        return patches.status_patch(found, None, None, wanted, now + timedelta(minutes=minutes))

    assert after(4) == {}
    (beat,) = after(5)["status"]["conditions"]
    assert (beat["lastHeartbeatTime"], "lastTransitionTime" in beat) == (
        "2026-01-01T00:05:00Z",
        False,
    )


def test_a_taint_that_a_person_set_is_not_taken_back():
    found = {
        "metadata": {"resourceVersion": "1"},
        "spec": {"taints": [{"key": "nodetally/unhealthy", "effect": "NoSchedule"}]},
    }

    assert (patches.taint_patch(found, True), patches.taint_patch(found, False)) == ({}, {})


def job_devices(node, hook):
    return read_gres(node, "gpu-17", hook).of_job(hook)


@pytest.mark.parametrize(
    ("conf", "minors"),
    [
        ("", [0, 1]),
        ("Name=gpu File=/dev/nvidia[0-2]", [0, 1]),
        ("name=gpu file=/dev/nvidia2\r\nName=gpu \\\n File=/dev/nvidia0 # spare: nvidia1", [0, 2]),
        ("NodeName=cpu[1-9] Name=gpu File=/dev/nvidia0\nNodeName=gpu-[09-17] Name=gpu "
         "File=/dev/nvidia[1,2]", [1, 2]),
        ("AutoDetect=nvml", [2, 0]),
        ("AutoDetect=nvidia", [0, 1]),
        ("NodeName=gpu-17 AutoDetect=nvml\nAutoDetect=off", [2, 0]),
        *((f"Name=gpu \\{end}\n File=/dev/nvidia[1,2]", [1, 2]) for end in ("\r", " ", " # two")),
        ("# the first is spare \\\nName=gpu File=/dev/nvidia[1,2]", [1, 2]),
        ('Name = gpu File="/dev/nvidia1"\nName=gpu File=/dev/nvi\\\ndia2', [1, 2]),
        ("AutoDetect=nvml\nNodeName=gpu-17 AutoDetect=off Name=gpu File=/dev/nvidia[0-2]", [0, 1]),
        ("Name=gpu File=/dev/nvidia0 Links=0,-1\nName=gpu File=/dev/nvidia1 Links=-1,0", [1, 0]),
    ],
)  # fmt: skip
def test_slurms_numbers_are_places_in_its_own_list(host, look, conf, minors):
    for gpu, minor in zip(host.add_nvidia(3), (2, 0, 1), strict=True):
        gpu.set(minor=minor)
    (host.folder / "gres.conf").write_text(conf)
    hook = {"SLURM_JOB_GPUS": "0,1", "SLURM_CONF": str(host.folder / "slurm.conf")}

    assert [device.minor for device in job_devices(look(), hook)] == minors


@pytest.mark.parametrize("hook", ["prolog", "epilog"])
def test_a_mistake_in_the_settings_fails_no_slurm_job(host, cli, hook):
    (config := host.folder / "config.toml").write_text('intervall = "2s"\n')

    without_gpus = cli("slurm", hook, f"--config={config}")
    assert (without_gpus.exit_code, without_gpus.stderr) == (0, "")
    unread = cli("slurm", hook, f"--config={config}", env={"SLURM_JOB_GPUS": "0"})
    assert (unread.exit_code, "intervall" in unread.stderr) == (0, True)


def test_a_gpu_that_is_only_hidden_from_the_daemon_fails_no_slurm_job(host, serve, cli):
    host.add_nvidia(2)
    serve(env={"CUDA_VISIBLE_DEVICES": "1"}).settled()
    hook = {"SLURM_JOB_GPUS": "0", "SLURM_CONF": str(host.folder / "slurm.conf")}

    assert cli("slurm", "prolog", env=hook).exit_code == 0


@pytest.mark.parametrize(
    ("conf", "listed"),
    [("", [0, 1]), ("AutoDetect=nvml", [0, 1, 2]), ("Name=gpu File=/dev/nvidia[0,1,3]", [0, 1, 3])],
)
def test_an_excluded_card_is_slurms_only_if_slurm_would_find_it(host, show, conf, listed):
    _, _, alike = host.add_nvidia(3)
    (display,) = host.add_nvidia(name="NVIDIA T1000")
    (host.folder / "gres.conf").write_text(conf)
    shown = show(exclude=f"{alike.id},{display.id}").data
    node = wire.parse(json.dumps(shown).encode(), Node)

    gres = read_gres(node, "gpu-17", {"SLURM_CONF": str(host.folder / "slurm.conf")})

    assert [device.minor for device in gres.devices] == listed


def test_a_hook_that_is_given_uuids_goes_by_them(host, look):
    _, second = host.add_nvidia(2)
    hook = {"SLURM_JOB_GPUS": "0", "CUDA_VISIBLE_DEVICES": second.uuid}

    assert [device.id for device in job_devices(look(), hook)] == [second.id]
