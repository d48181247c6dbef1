"""The health check, the prolog and the epilog, under real Slurm."""

import pytest

from rig.daemon import eventually
from rig.host import GIB

# The job leaves a file with its GPU's number, and stays until it is told to go.
STAY = "echo $SLURM_JOB_GPUS >$SLURM_JOB_ID.ran; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done"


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


def has_run(slurm, job):
    return (slurm.folder / f"{job}.ran").exists()


def finish(slurm, job):
    (slurm.folder / f"{job}.go").touch()
    eventually(lambda: slurm.job_state(job) == "COMPLETED", 60)


def test_a_fault_drains_and_a_repair_resumes(gpus, export, slurm):
    slurm.start(export, "HealthCheckInterval=2", hooks=True)
    job = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, job), 60)

    gpus[1].fail(15)
    slurm.comes_to(f"draining nodetally: FAIL: {gpus[1].id} unhealthy (lost)")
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

    why = f"nodetally: FAIL: {gpus[1].id} holds 12.0 GiB with no process (leftover_memory)"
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

    finish(slurm, start("gpu:1"))
    assert slurm.state() == f"drained nodetally: FAIL: {gpus[0].id} in use"


def test_what_a_person_did_is_never_touched(gpus, daemon, export, slurm):
    slurm.start(export, hooks=True)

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
        ("DOWN", "new disks", "down"),
    ]:
        slurm.update(f"State={state}", f"Reason={reason}")
        assert through_a_fault() == (f"{shown} {reason}",) * 2
        slurm.update("State=RESUME")


def test_a_drain_that_a_person_took_over_stays(gpus, export, cli, slurm):
    slurm.start(export, hooks=True)
    cli("pause")
    assert slurm.after_check().startswith("drained nodetally: PAUSED")
    cli("resume")
    eventually(lambda: slurm.after_check() == "idle none")

    cli("cordon", "--reason", 'a "fan" : rattles')
    ours = slurm.after_check().removeprefix("drained ")
    assert ours == "nodetally: FAIL: node cordoned: a 'fan': rattles"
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

    slurm.comes_to(f"drained nodetally: FAIL: {gpus[0].id} unhealthy (lost)")
    gpus[0].repair()
    daemon.until(lambda view: view.gpus == (2, 2))
    assert slurm.after_check() == "idle none"


def test_a_reboot_does_not_return_a_node_with_a_bad_gpu(gpus, daemon, export, slurm):
    slurm.start(export, "RebootProgram=/bin/true", "HealthCheckInterval=600", hooks=True)
    ours = f"nodetally: FAIL: {gpus[0].id} unhealthy (lost)"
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
        slurm.comes_to(f"drained nodetally: FAIL: {gpus[0].id} unhealthy (timed_out)")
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
    assert "this would drain the node over job 1: FAIL" in slurm.hooks_log
    assert "waiting" not in slurm.hooks_log
