"""The health check, the prolog and the epilog, under real Slurm."""

import json

import pytest

from rig.daemon import eventually
from rig.host import GIB
from rig.slurm import STAY, finish, has_run

BLAME = "The hardware was at fault"


@pytest.fixture
def gpus(host):
    """In Slurm's order, which is that of the minor numbers and not that of the bus."""
    first, second = host.add_nvidia(2)
    return second.set(minor=0), first.set(minor=1)


@pytest.fixture
def daemon(gpus, serve):
    (started := serve()).settled()
    return started


@pytest.fixture
def export(daemon, cli):
    return cli("export", "slurm", "--shards=5").stdout


def printed(slurm, job):
    return (slurm.folder / f"slurm-{job}.out").read_text()


def test_a_fault_drains_and_a_repair_resumes(gpus, export, slurm):
    slurm.start(export, "HealthCheckInterval=2", hooks=True)
    job = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, job), 60)

    gpus[1].fail(15)
    slurm.comes_to(f"draining lost on {gpus[1].id} (nodetally)")
    finish(slurm, job)
    gpus[1].repair()
    slurm.comes_to("idle none")


def test_a_job_is_kept_off_a_gpu_with_leftover_memory(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)
    gpus[1].set(used=12 * GIB)
    daemon.until(lambda view: view[gpus[1]]["occupancy"] == "leftover")

    on_clean = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, on_clean), 60)
    kept_off = slurm.submit("gpu:1", STAY)

    why = f"leftover_memory on {gpus[1].id}: 12.0 GiB (nodetally)"
    slurm.comes_to(f"draining {why}")
    eventually(lambda: slurm.job_state(kept_off) == "PENDING", 60)
    assert not has_run(slurm, kept_off)
    finish(slurm, on_clean)
    assert slurm.after_check() == f"drained {why}"
    gpus[1].set(used=0)
    daemon.until(lambda view: view[gpus[1]]["occupancy"] == "idle")
    assert slurm.after_check() == "idle none"


def test_two_shard_jobs_share_a_gpu_but_a_whole_one_must_be_left_clean(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)

    def start(gres):
        job = slurm.submit(gres, STAY)
        eventually(lambda: has_run(slurm, job), 60)
        gpus[0].set(processes="77:1024", used=12 * GIB)
        daemon.until(lambda view: view[gpus[0]]["occupancy"] == "in_use")
        return job

    first, second = start("shard:2"), start("shard:2")
    finish(slurm, first)
    assert slurm.state() == "mixed none"
    gpus[0].set(processes=None, used=0)
    finish(slurm, second)
    assert slurm.state() == "idle none"

    finish(slurm, job := start("gpu:1"))
    why = f"process left on {gpus[0].id} by job {job} of root"
    assert slurm.state() == f"drained {why} (nodetally)"
    (reason,) = daemon.until(lambda view: view.data["reasons"]).data["reasons"]
    assert why in reason["message"]
    assert daemon.metric("node_reason", code="left_unclean", subject=gpus[0].id) == 1
    gpus[0].set(processes=None, used=0)
    eventually(lambda: slurm.after_check() == "idle none")
    daemon.until(lambda view: not view.data["reasons"])


def test_what_a_person_did_is_never_touched(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True).after_check()

    def through_a_fault():
        gpus[0].fail(15)
        daemon.until(lambda view: view.gpus == (1, 2))
        during = slurm.after_check()
        gpus[0].repair()
        daemon.until(lambda view: view.gpus == (2, 2))
        return during, slurm.after_check()

    for state, reason, shown in [
        ("DRAIN", "new disks", "drained"),
        ("DRAIN", "nodetally: FAIL: keep it for the vendor", "drained"),
        ("DRAIN", "keep it for the vendor (nodetally)", "drained"),
        ("DOWN", "new disks", "down"),
    ]:
        slurm.update(f"State={state}", f"Reason={reason}")
        assert through_a_fault() == (f"{shown} {reason}",) * 2
        slurm.update("State=RESUME")


def test_a_drain_that_a_person_took_over_stays(gpus, export, cli, slurm):
    slurm.start(export, hooks=True)
    cli("pause")
    assert slurm.after_check() == "drained paused for maintenance (nodetally)"
    cli("resume")
    eventually(lambda: slurm.after_check() == "idle none")

    cli("cordon", "--reason", 'a "fan" : rattles')
    ours = slurm.after_check().removeprefix("drained ")
    assert ours == "node cordoned: a 'fan': rattles (nodetally)"
    slurm.update("State=DRAIN", f"Reason={ours}, and so does a disk")
    cli("uncordon")
    assert slurm.after_check() == f"drained {ours}, and so does a disk"


def test_a_node_that_was_not_responding_does_not_return_with_a_bad_gpu(gpus, daemon, export, slurm):
    slurm.start(
        export, "SlurmdTimeout=3", "ReturnToService=2", "HealthCheckInterval=600", hooks=True
    )
    slurm.slurmd.terminate()
    slurm.comes_to("down Not responding")
    gpus[0].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))

    slurm.start_slurmd()

    slurm.comes_to(f"drained lost on {gpus[0].id} (nodetally)")
    gpus[0].repair()
    daemon.until(lambda view: view.gpus == (2, 2))
    assert slurm.after_check() == "idle none"


def test_a_reboot_does_not_return_a_node_with_a_bad_gpu(gpus, daemon, export, slurm):
    slurm.start(export, "RebootProgram=/bin/true", "HealthCheckInterval=600", hooks=True)
    ours = f"lost on {gpus[0].id} (nodetally)"
    slurm.shut_down("ASAP", "nextstate=RESUME")
    gpus[0].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))

    assert slurm.boot() == f"fail {ours}"
    job = slurm.submit("gpu:1", STAY)
    assert slurm.after_check() == f"drained {ours}"

    # A person tries another reboot, which does not help either.
    slurm.shut_down("nextstate=RESUME", "reason=a cold start")
    assert slurm.boot() == f"fail {ours}"
    assert (slurm.job_state(job), has_run(slurm, job)) == ("PENDING", False)
    slurm("scancel", job)
    gpus[0].repair()
    daemon.until(lambda view: view.gpus == (2, 2))
    assert slurm.after_check() == "idle none"

    # A drain that outlasts the reboot is its owner's.
    slurm.update("State=DRAIN", "Reason=new disks")
    slurm.shut_down()
    gpus[0].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))
    assert slurm.boot() == "drained new disks : reboot issued"


def test_a_daemon_that_is_away_fails_no_job_and_changes_nothing(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)
    gpus[0].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))
    assert [slurm.hook("prolog", SLURM_JOB_GPUS=number) for number in ("", "1", "0")] == [0, 0, 1]
    drained = slurm.state()
    assert gpus[0].id in drained

    daemon.stop()

    assert slurm.after_check() == drained
    slurm.update("State=RESUME")
    assert slurm("srun", "--gres=gpu:2", "echo", "ran") == "ran"
    slurm.comes_to("idle none")


@pytest.mark.parametrize("outcome", ["cleared", "convicted"])
def test_a_job_waits_in_the_prolog_for_a_suspect(gpus, serve, cli, slurm, outcome):
    daemon = serve(grace="1h" if outcome == "cleared" else "20s")
    daemon.settled()
    slurm.start(cli("export", "slurm").stdout, hooks=True)
    gpus[0].fail("hang")
    daemon.until(lambda view: view.verdict == "unknown")

    job = slurm.submit("gpu:1", STAY)

    eventually(lambda: f"waiting up to 120s for {gpus[0].id}" in slurm.hooks_log, 60)
    assert ("drain" in slurm.after_check(), has_run(slurm, job)) == (False, False)
    if outcome == "cleared":
        gpus[0].repair()
        eventually(lambda: has_run(slurm, job), 60)
        finish(slurm, job)
        slurm.comes_to("idle none")
    else:
        slurm.comes_to(f"drained timed_out on {gpus[0].id} (nodetally)")
        assert (slurm.job_state(job), has_run(slurm, job)) == ("PENDING", False)


def test_unenforced_hooks_only_log_and_still_lift_an_earlier_drain(
    gpus, daemon, serve, export, slurm
):
    slurm.start(export, hooks=True)
    gpus[0].fail(15)
    daemon.until(lambda view: view.verdict == "faulty")
    drained = slurm.after_check()
    daemon.stop()
    daemon = serve(enforce=False, grace="1h")
    daemon.settled()

    assert slurm.after_check() == drained != "idle none"
    gpus[0].repair()
    daemon.until(lambda view: view.verdict == "fine")
    assert slurm.after_check() == "idle none"

    for fault, verdict in [(15, "faulty"), (None, "fine"), ("hang", "unknown")]:
        gpus[0].fail(fault)
        daemon.until(lambda view, verdict=verdict: view.verdict == verdict)
        finish(slurm, slurm.submit("gpu:1", STAY))
        assert slurm.after_check() == "idle none"
    assert "this would drain the node over job 1: lost" in slurm.hooks_log
    assert "waiting" not in slurm.hooks_log


def test_a_drain_of_an_earlier_release_is_lifted(host, gpus, export, slurm):
    slurm.start(export, hooks=True)
    reason = f"nodetally: FAIL: {gpus[0].id} unhealthy (lost)"
    record = host.state_dir / "slurm-gpu-17.json"

    # 0.1.0 kept no record, and this is that of 0.2.0.
    for stored in ("", json.dumps({"reasons": [reason], "displaced": "", "unclean": []})):
        record.write_text(stored)
        slurm.update("State=DRAIN", f"Reason={reason}")
        assert slurm.after_check() == "idle none"


def test_a_healthy_node_asks_the_controller_once_in_a_boot(host, gpus, daemon, export, slurm):
    slurm.start(export, hooks=True).spy_on("sinfo", "scontrol", "squeue")

    for _ in ("this boot", "the next"):
        slurm.after_check()
        assert slurm.calls() == ["sinfo -h -n gpu-17 -o %T|%E"]
        slurm.after_check()
        assert (slurm.hook("prolog", SLURM_JOB_GPUS="0"), slurm.calls()) == (0, [])
        host.reboot()

    gpus[0].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))
    slurm.after_check()
    assert slurm("sinfo", "-hR", "-o", "%20E") == f"lost on {gpus[0].id}"
    slurm.calls()
    slurm.after_check()
    assert [call.split()[0] for call in slurm.calls()] == ["sinfo", "squeue"]
    gpus[0].repair()
    daemon.until(lambda view: view.gpus == (2, 2))
    assert slurm.after_check() == "idle none"
    slurm.calls()
    slurm.after_check()
    assert slurm.calls() == []


def test_an_excluded_card_counts_until_it_has_left_gres_conf(gpus, daemon, serve, export, slurm):
    slurm.start(export, hooks=True)
    gpus[1].fail(15)
    daemon.until(lambda view: view.gpus == (1, 2))
    daemon.stop()
    assert serve(exclude=gpus[1].id).settled().verdict == "fine"

    assert slurm.after_check() == f"drained excluded {gpus[1].id} is in gres.conf (nodetally)"
    assert [slurm.hook("prolog", SLURM_JOB_GPUS=number) for number in "01"] == [0, 1]

    conf = slurm.folder / "gres.conf"
    conf.write_text("".join(x for x in conf.read_text().splitlines(True) if "nvidia1" not in x))
    assert slurm.after_check() == "idle none"


def test_only_the_owner_of_a_failed_gpu_is_told_and_only_once(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)
    hit, spared = (slurm.submit("gpu:1", STAY) for _ in gpus)
    eventually(lambda: has_run(slurm, hit) and has_run(slurm, spared), 60)
    slurm("scontrol", "update", f"JobId={hit}", "AdminComment=billed")

    gpus[0].announce(79)
    daemon.until(lambda view: view.gpus == (1, 2))
    for _ in range(2):
        slurm.after_check()

    comments = [slurm("scontrol", "show", "job", job) for job in (hit, spared)]
    assert [(text.count(BLAME), "billed" in text) for text in comments] == [(1, True), (0, False)]
    eventually(lambda: BLAME in printed(slurm, hit))
    for job in (hit, spared):
        finish(slurm, job)
    assert [printed(slurm, job).count(BLAME) for job in (hit, spared)] == [1, 0]


def test_jobs_that_share_the_failed_gpu_are_told_too(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)
    spared = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, spared), 60)
    sharing = [slurm.submit("shard:2", STAY) for _ in range(2)]
    eventually(lambda: all(has_run(slurm, job) for job in sharing), 60)

    gpus[1].announce(79)
    daemon.until(lambda view: view.gpus == (1, 2))
    slurm.after_check()

    eventually(lambda: all(BLAME in printed(slurm, job) for job in sharing))
    assert BLAME not in printed(slurm, spared)
    for job in (spared, *sharing):
        finish(slurm, job)


def test_a_job_that_dies_of_the_fault_before_any_check_is_told_by_the_epilog(
    gpus, daemon, export, slurm
):
    slurm.start(export, hooks=True)
    job = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, job), 60)

    gpus[0].announce(79)
    daemon.until(lambda view: view.gpus == (1, 2))
    finish(slurm, job)

    assert printed(slurm, job).count(BLAME) == 1
    assert slurm.state() == f"drained xid_79 on {gpus[0].id} (nodetally)"


@pytest.mark.parametrize("script", ["exit 1", "kill -KILL $$", "exec no-such-python"])
def test_a_nodetally_that_cannot_start_drains_nothing(export, slurm, script):
    slurm.start(export, hooks=True)
    (program := slurm.folder / "bin/nodetally").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)

    assert slurm("srun", "--gres=gpu:1", "echo", "ran") == "ran"

    slurm.comes_to("idle none")
