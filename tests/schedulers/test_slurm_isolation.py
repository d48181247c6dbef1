"""`isolate = "gpu"` under real Slurm: a placeholder job holds the bad GPU, and the rest work on."""

import itertools

import pytest

from rig.daemon import eventually
from rig.host import GIB
from rig.slurm import STAY, finish, has_run

# A short job that notes its GPU.
NOTE = "echo $SLURM_JOB_GPUS >>given; sleep 1"


@pytest.fixture
def count():
    return 3


@pytest.fixture
def gpus(host, count):
    return host.add_nvidia(count)


@pytest.fixture
def daemon(gpus, serve):
    (started := serve()).settled()
    return started


@pytest.fixture
def start(daemon, cli, slurm):
    slurm.settings.write_text('[slurm]\nisolate = "gpu"\n')
    export = cli("export", "slurm").stdout
    return lambda *settings, **options: slurm.start(export, *settings, hooks=True, **options)


def fail(daemon, gpu):
    gpu.fail(15)
    daemon.until(lambda view: view[gpu]["verdict"] == "faulty")


def held(slurm):
    return sorted(slurm.placeholders().values())


def comes_to_hold(slurm, *numbers):
    """A check may have to wait for a job that is ending."""
    eventually(lambda: slurm.after_check().endswith(" none") and held(slurm) == [*numbers], 60)
    assert slurm.reservations() == []


@pytest.mark.parametrize("count", [8])
def test_jobs_stream_through_seven_gpus_while_one_fails_is_held_and_is_repaired(
    gpus, daemon, start, slurm
):
    start("HealthCheckInterval=3", cpus=16, partition="MaxTime=30")
    (given := slurm.folder / "given").touch()

    def streams_on(numbers):
        """Keeps jobs queued until each of the GPUs has had a new one. Returns all that had."""
        before = len(given.read_text().split())

        def used():
            for _ in range(12 - len(slurm("squeue", "-h", "-n", "stream").splitlines())):
                slurm.submit("gpu:1", NOTE, "-J", "stream")
            return set(given.read_text().split()[before:])

        eventually(lambda: used() >= set(numbers), 120)
        return used()

    streams_on("01234567")
    fail(daemon, gpus[5])
    eventually(lambda: held(slurm) == ["5"] and not slurm.reservations(), 120)
    # A job that had passed its prolog before the fault has ended, or the hold would have waited.
    since = len(given.read_text().split())
    streams_on("0123467")

    (lost,) = slurm.placeholders()
    slurm("scancel", lost)
    eventually(lambda: lost not in slurm.placeholders())
    streams_on("0123467")
    eventually(lambda: held(slurm) == ["5"] and not slurm.reservations(), 120)
    streams_on("0123467")
    assert "5" not in given.read_text().split()[since:]
    assert slurm("squeue", "-h", "-t", "F,NF,CA", "-n", "stream") == ""

    gpus[5].repair()
    streams_on("01234567")
    assert (held(slurm), slurm.reservations()) == ([], [])
    slurm("scancel", "-n", "stream")
    assert slurm("srun", "--gres=gpu:8", "printenv", "CUDA_VISIBLE_DEVICES") == "0,1,2,3,4,5,6,7"


def test_a_cordon_and_an_exclusion_are_held_too_and_each_is_released_alone(
    gpus, daemon, serve, cli, start, slurm
):
    start()
    cli("cordon", gpus[2].id)
    comes_to_hold(slurm, "2")
    (first,) = slurm.placeholders()
    assert slurm("squeue", "-hj", first, "-o", "%l") == "UNLIMITED"
    daemon.stop()
    serve(exclude=gpus[0].id).settled()
    comes_to_hold(slurm, "0", "2")
    assert first in slurm.placeholders()
    assert slurm("srun", "--gres=gpu:1", "printenv", "CUDA_VISIBLE_DEVICES") == "1"

    cli("uncordon", gpus[2].id)

    comes_to_hold(slurm, "0")


def test_a_fault_of_the_node_or_its_driver_drains_it(host, gpus, daemon, cli, start, slurm):
    start()
    fail(daemon, gpus[0])
    comes_to_hold(slurm, "0")

    cli("pause")
    assert (slurm.after_check().partition(" ")[2], held(slurm)) == (
        "paused for maintenance (nodetally)",
        [],
    )
    cli("resume")
    gpus[1].set(fabric_state=2)
    daemon.until(lambda view: view.codes(gpus[1]) == ["fabric_not_ready"])
    assert "fabric_not_ready on" in slurm.after_check()
    gpus[1].set(fabric_state=3)
    comes_to_hold(slurm, "0")
    host.nvml.fail(18)
    daemon.until(lambda view: view.state() == "version_mismatch")
    assert "version_mismatch of the nvidia driver" in slurm.after_check()
    assert held(slurm) == []


def test_the_node_stays_drained_while_a_job_has_the_bad_gpu(gpus, daemon, start, slurm):
    start()
    job = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, job), 60)
    fail(daemon, gpus[0])

    why = f"lost on {gpus[0].id}; not held: job {job} is on it (nodetally)"
    assert (slurm.after_check(), held(slurm)) == (f"draining {why}", [])

    finish(slurm, job)
    comes_to_hold(slurm, "0")


@pytest.mark.parametrize(
    ("options", "why"),
    [
        ({"partition": "OverSubscribe=EXCLUSIVE"}, "its partition gives each job the whole node"),
        ({"partition": "DisableRootJobs=YES"}, "sbatch: "),
        ({"cpus": 2}, "its placeholder does not start"),
    ],
)
def test_a_hold_that_cannot_be_made_leaves_the_node_drained_and_says_why(
    gpus, daemon, start, slurm, options, why
):
    start(**options)
    fail(daemon, gpus[2])

    state = slurm.after_check()

    assert state.startswith("drain")
    assert f"lost on {gpus[2].id}; not held: {why}" in state
    assert (held(slurm), slurm.reservations()) == ([], [])
    gpus[2].repair()
    eventually(lambda: slurm.after_check() == "idle none", 60)


def test_a_bad_gpu_that_gres_conf_names_by_another_file_drains_the_node(gpus, daemon, cli, slurm):
    slurm.settings.write_text('[slurm]\nisolate = "gpu"\n')
    slurm.start(cli("export", "slurm").stdout.replace("/dev/nvidia", "/dev/card"), hooks=True)
    assert slurm.after_check().endswith(" none")

    fail(daemon, gpus[0])

    assert "not held: its number in Slurm is unknown" in slurm.after_check()


def test_a_pulled_card_does_not_shadow_the_gpu_that_got_its_file(
    host, gpus, daemon, serve, cli, slurm
):
    fail(daemon, gpus[1])
    daemon.stop()
    gpus[1].unplug()
    host.reboot()
    gpus[2].set(minor=1)
    serve(exclude=gpus[1].id).settled()
    slurm.settings.write_text('[slurm]\nisolate = "gpu"\n')

    slurm.start(cli("export", "slurm").stdout, hooks=True)

    assert (slurm.after_check().endswith(" none"), held(slurm)) == (True, [])


def test_a_gpu_that_was_left_unclean_and_then_dies_is_held(gpus, daemon, start, slurm):
    start()
    job = slurm.submit("gpu:1", STAY)
    eventually(lambda: has_run(slurm, job), 60)
    gpus[0].set(processes="77:1024", used=12 * GIB)
    daemon.until(lambda view: view[gpus[0]]["occupancy"] == "in_use")
    finish(slurm, job)
    assert "process left on" in slurm.after_check()

    gpus[0].set(processes=None, used=0)
    fail(daemon, gpus[0])

    comes_to_hold(slurm, "0")


def test_a_placeholder_blocks_no_drain_and_no_reboot(gpus, daemon, start, slurm):
    start("RebootProgram=/bin/true")
    fail(daemon, gpus[1])
    comes_to_hold(slurm, "1")

    slurm.update("State=DRAIN", "Reason=new disks")
    slurm.after_check()
    slurm.comes_to("drained new disks")
    slurm.update("State=RESUME")
    comes_to_hold(slurm, "1")

    # Without ASAP the node stays open, so it must be drained before its placeholder goes.
    slurm("scontrol", "reboot", "gpu-17")
    assert slurm.after_check().endswith(f"lost on {gpus[1].id} (nodetally)")
    eventually(lambda: "REBOOT_ISSUED" in slurm("scontrol", "show", "node"), 90)
    assert held(slurm) == []


def test_the_prolog_guards_a_held_gpu_while_the_daemon_is_away(gpus, daemon, serve, start, slurm):
    start()
    fail(daemon, gpus[0])
    comes_to_hold(slurm, "0")
    daemon.stop()
    comes_to_hold(slurm, "0")
    assert slurm("srun", "--gres=gpu:2", "printenv", "CUDA_VISIBLE_DEVICES") == "1,2"

    slurm("scancel", *slurm.placeholders())
    slurm.comes_to("idle none")
    job = slurm.submit("gpu:1", STAY)

    slurm.comes_to(f"drained lost on {gpus[0].id} (nodetally)")
    assert (slurm.job_state(job), has_run(slurm, job)) == ("PENDING", False)
    slurm("scancel", job)
    assert "not held: the daemon does not answer" in slurm.after_check()
    serve().settled()
    comes_to_hold(slurm, "0")


def test_only_root_passes_for_a_placeholder(gpus, daemon, start, slurm):
    start()
    fail(daemon, gpus[0])
    comes_to_hold(slurm, "0")
    comment = slurm("squeue", "-hj", *slurm.placeholders(), "-o", "%k")
    job = {"SLURM_JOB_GPUS": "0", "SLURM_JOB_COMMENT": comment}

    assert [slurm.hook("prolog", SLURM_JOB_UID=uid, **job) for uid in ("0", "1000")] == [0, 1]


def test_unenforced_nothing_new_is_held_and_an_earlier_hold_is_released(
    gpus, daemon, serve, start, slurm
):
    start()
    fail(daemon, gpus[0])
    comes_to_hold(slurm, "0")
    daemon.stop()
    daemon = serve(enforce=False)
    daemon.settled()

    fail(daemon, gpus[1])
    comes_to_hold(slurm, "0")
    assert "this would hold a GPU" in slurm.hooks_log
    gpus[0].repair()
    comes_to_hold(slurm)


def test_a_check_that_is_killed_at_any_step_leaves_nothing_behind(gpus, daemon, cli, start, slurm):
    start()
    counter = slurm.folder / "steps left"
    # Asking changes nothing, so the hook is killed before each command that tells Slurm something.
    slurm.spy_on(
        *("scontrol", "sbatch", "scancel"),
        first=f"""case "$*" in *show*) ;; *)
        left=$(cat '{counter}'); echo $((left - 1)) >'{counter}'
        [ $left != 0 ] || {{ kill -KILL $PPID; exit 1; }} ;; esac""",
    )

    for steps in itertools.count(1):
        cli("cordon", gpus[1].id)
        counter.write_text(str(steps))
        if slurm.hook("health-check") == 0:
            break
        is_guarded = slurm.state().startswith("drain") or slurm.reservations() or "1" in held(slurm)
        assert is_guarded, steps
        counter.write_text("-1")
        if steps % 2:
            comes_to_hold(slurm, "1")
        cli("uncordon", gpus[1].id)
        comes_to_hold(slurm)
        slurm.comes_to("idle none")

    assert (steps > 8, held(slurm)) == (True, ["1"])
