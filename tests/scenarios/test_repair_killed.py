"""However a repair ends, the good cards return, the bad one stays out, and nothing else changes."""

import json
import os
import signal
import threading

import pytest

from rig.daemon import children, eventually, exists
from rig.repair import script, until_fails

pytestmark = pytest.mark.long

# What it says as each step begins. It is held in those that would otherwise pass at once.
STEPS = ["waiting for", "letting go", "resetting it", "reading it again", "testing it"]


@pytest.fixture
def scene(host, serve, smi, cli):
    bad, good, cordoned = host.add_nvidia(3, persistence=1)
    until_fails(daemon := serve(), bad)
    cli("cordon", cordoned.id, "--reason", "mine")
    return daemon, bad, good


def hangs(smi, request):
    request.addfinalizer((over := threading.Event()).set)
    smi.during = lambda cards: over.wait(60) and None


def is_as_it_should_be(daemon, bad, good):
    def is_tidy(view):
        reasons = [cordon["reason"] for cordon in view.data["cordons"]]
        return view.offered == {good.id} and reasons == ["mine"]

    daemon.until(is_tidy, meanwhile=lambda view: bad.id not in view.offered)
    view = daemon.after_polls(5, meanwhile=lambda view: bad.id not in view.offered)
    return view[bad]["verdict"] == "faulty"


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM])
@pytest.mark.parametrize("step", STEPS)
def test_it_is_killed_at_each_step(host, scene, smi, start_repair, repair, request, step, how):
    daemon, bad, good = scene
    if step == "waiting for":
        bad.set(processes="77:1024")
    elif step in ("letting go", "resetting it"):
        hangs(smi, request)
    elif step == "reading it again":
        smi.during = lambda cards: bad.set(fabric_state=2) and None
    test = json.dumps([script(host, 'echo $$ >"$0.pid"; exec sleep 60')])
    (running := start_repair(grace="500ms", repair__test=test)).says(step)
    if step == "resetting it":
        eventually(lambda: smi.resets)
        assert bad.values["persistence"] == 0
    elif step == "testing it":
        eventually((host.folder / "site.pid").exists)

    running.send_signal(how)

    assert running.wait(60) == (3 if how == signal.SIGTERM else -how)
    assert is_as_it_should_be(daemon, bad, good)
    assert bad.values["persistence"] == 1
    started = [*smi.pids, *(int(file.read_text()) for file in host.folder.glob("site.pid"))]
    assert not any(map(exists, started))
    if step not in STEPS[:2]:
        assert daemon.metric("device_repairs_total", outcome="interrupted") == 1

    smi.during = lambda cards: None
    bad.set(processes=None, fabric_state=None)
    assert repair(bad.id).returncode == 0
    assert daemon.view().offered == {bad.id, good.id}


def test_the_next_repair_turns_persistence_on_if_all_its_processes_were_killed(
    scene, smi, start_repair, repair, request
):
    daemon, bad, good = scene
    hangs(smi, request)
    running = start_repair()
    eventually(lambda: smi.resets)

    for pid in (*children(running.pid), running.pid, *smi.pids):
        os.kill(pid, signal.SIGKILL)

    assert is_as_it_should_be(daemon, bad, good)
    assert (repair(good.id).returncode, bad.values["persistence"]) == (0, 1)


def test_a_reset_that_hangs_is_given_up(scene, smi, repair, request):
    daemon, bad, good = scene
    hangs(smi, request)

    result = repair(repair__reset_timeout="2s")

    assert (result.returncode, "did not end within 2 s" in result.stdout) == (1, True)
    assert (is_as_it_should_be(daemon, bad, good), bad.values["persistence"]) == (True, 1)


def test_a_pause_that_begins_during_the_reset_outlasts_it(scene, smi, start_repair, cli, request):
    daemon, bad, good = scene
    hangs(smi, request)
    running = start_repair(grace="100ms")
    eventually(lambda: smi.resets)
    assert (cli("resume").exit_code, cli("pause").exit_code) == (3, 0)

    running.terminate()

    assert running.wait(60) == 3
    view = daemon.view()
    assert (view.state(), view[good]["verdict"], view[bad]["verdict"]) == (
        "paused",
        "held",
        "faulty",
    )


def test_a_second_signal_does_not_end_the_pause_under_a_reset(scene, smi, start_repair, request):
    daemon, bad, good = scene
    request.addfinalizer((over := threading.Event()).set)
    smi.during = lambda cards: over.wait(60) and None
    running = start_repair(grace="1m")
    eventually(lambda: smi.resets)

    eventually(lambda: running.terminate() or "gets `grace` to finish" in running.log)

    assert daemon.view().state() == "paused"
    over.set()
    assert (running.wait(60), is_as_it_should_be(daemon, bad, good)) == (3, True)


def test_persistence_is_restored_if_only_the_guard_is_killed(scene, smi, start_repair, request):
    _, bad, _ = scene
    hangs(smi, request)
    running = start_repair()
    eventually(lambda: smi.resets)

    for pid in (*children(running.pid), *smi.pids):
        os.kill(pid, signal.SIGKILL)

    assert (running.wait(60), bad.values["persistence"]) == (1, 1)
