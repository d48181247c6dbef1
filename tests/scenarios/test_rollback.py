"""Fleets roll back. The released daemon, from this repository's history, shares a state folder."""

import os
import subprocess
import sys

import pytest

from nodetally.facts.faults import LATCH, Fault
from nodetally.facts.stored import State
from nodetally.rules import RULES
from nodetally.state.files import as_stored
from rig.daemon import codes, run
from rig.ports import Port
from rig.programs import REPOSITORY, output
from rig.repair import until_fails

pytestmark = pytest.mark.long


@pytest.fixture
def released(tmp_path):
    """The variables under which a command is that of 0.2.0."""
    command = ["git", "-C", REPOSITORY, "archive", "d469ccf", "daemon", "probes"]
    archive = subprocess.run(command, capture_output=True)
    if archive.returncode:
        pytest.skip("this checkout lacks the history of 0.2.0")
    (tmp_path / "old").mkdir()
    subprocess.run(["tar", "-xC", tmp_path / "old"], input=archive.stdout, check=True)
    return {"PYTHONPATH": f"{tmp_path}/old/daemon:{tmp_path}/old/probes"}


def standing(view):
    """Each reason with its time, each count of faults, and each cordon with its owner."""
    return (
        {d["id"]: [(r["code"], r["since"]) for r in d["reasons"]] for d in view.devices},
        {d["id"]: d["recent_faults"] for d in view.devices},
        [(r["code"], r["subject"], r["since"]) for r in view.data["reasons"]],
        view.data["cordons"],
    )


def test_each_release_keeps_what_the_other_has_stored(host, serve, released):
    # One pair for each of the first three runs to break, and one card for each to cordon.
    latched, worn, cordoned = (host.add_nvidia(3) for _ in range(3))
    ports = [Port(host, f"mlx5_{number}") for number in range(3)]
    known = None

    for turn, env in enumerate([released, {}, released, {}]):
        daemon = serve(env=env)
        daemon.until(lambda view: view.data["ports"])
        view = daemon.after_polls(1)
        assert daemon.metric("node_info", version="0.2.0") == (1 if env else None)
        assert (standing(view), view.data["warnings"]) == (known or standing(view), [])
        if turn == 3:
            break
        latched[turn].announce(48)
        worn[turn].set(remap_failed=1)
        ports[turn].down()
        assert (
            run(host, "cordon", cordoned[turn].id, f"--owner=team {turn}", env=env).returncode == 0
        )
        daemon.until(
            lambda view, turn=turn: (
                view.gpus == (6 - 3 * turn, 9) and len(view.data["reasons"]) == turn + 1
            )
        )
        # From now on, only the state folder knows of this fault.
        worn[turn].fail(4, "nvmlDeviceGetRemappedRows").set(code145=4)
        view = daemon.until(lambda view, gpu=worn[turn]: "permission_limited" in view.codes(gpu))
        known = standing(view)
        daemon.stop()

    assert [codes(device)[0] for device in view.devices] == [
        *["xid_48"] * 3,
        *["remap_failed"] * 3,
        *["cordoned"] * 3,
    ]
    assert [device["recent_faults"] for device in view.devices] == [1] * 6 + [0] * 3
    assert [cordon["owner"] for cordon in view.data["cordons"]].count("team 1") == 1


def test_a_group_that_may_write_to_the_state_folder_gets_the_lock_files(host, serve):
    """The chart of 0.2.0 runs its daemon in such a group, and this one as root."""
    host.add_nvidia()
    host.state_dir.mkdir(exist_ok=True)
    host.state_dir.chmod(0o775)
    os.chown(host.state_dir, -1, group := os.getgid() or 10001)

    serve().settled()

    locks = [(host.state_dir / name).stat() for name in (".daemon", ".worker-nvidia-0")]
    assert {(lock.st_gid, lock.st_mode & 0o060) for lock in locks} == {(group, 0o060)}


def test_no_fault_of_this_release_becomes_graver_under_the_last(host, serve, released):
    braked, capped, _ = host.add_nvidia(3, load=99, power_mw=630_000)
    port = Port(host, "mlx5_0")
    port.set(**{"counters/symbol_error": 0})
    host.write("proc/70/comm", "nv-fabricmanage")
    host.log(f"mlx5_core {port.address}: device's health compromised - reached miss count")
    (config := host.folder / "config.toml").write_text('[baseline]\nports."Ethernet 1 Gb/s" = 1')
    daemon = serve(env={"NODETALLY_CONFIG": str(config)}, slow_after="300ms")
    daemon.after_polls(20)
    braked.set(throttle=0x88, clock1=86)
    capped.set(throttle=0x4, clock1=1200, power_limit_mw=350_000, power_mw=349_000)
    port.set(**{"counters/symbol_error": 999})
    (host.root / "proc/70/comm").unlink()
    daemon.until(lambda view: len(view.data["reasons"]) == 4 and view.codes(capped) == ["slow"])
    daemon.until(lambda view: "crippled" in view.codes(braked))
    daemon.stop()

    old = serve(env=released)
    view = old.after_polls(1)

    assert (view.gpus, view.data["health"], view.data["warnings"]) == ((3, 3), "healthy", [])
    assert "throttled" in {event["state"] for event in old.events()}


def test_what_a_repair_leaves_becomes_no_graver(host, serve, released, smi, repair, start_repair):
    repaired, failed, waiting, _ = host.add_nvidia(4)
    (daemon := serve()).settled()
    for gpu in (repaired, failed):
        until_fails(daemon, gpu)
    assert repair(repaired.id).returncode == 0
    assert repair(failed.id, repair__test='["false"]').returncode == 1
    waiting.set(remap_pending=1, processes="77:1024")
    (host.state_dir / "drained-in-slurm").touch()
    daemon.until(lambda view: view.data["reasons"] and view.codes(waiting))
    (running := start_repair(waiting.id)).says("waiting for")
    running.terminate()
    running.wait()
    told = daemon.events()
    daemon.stop()

    view = (old := serve(env=released)).after_polls(1)

    expected = [[], ["self_test_failed"], ["remap_pending"], []]
    assert [codes(device) for device in view.devices] == expected
    assert (view.data["reasons"], view.data["warnings"], view.data["cordons"]) == ([], [], [])
    assert [e["state"] for e in old.events()[: len(told)]] == [e["state"] for e in told]
    assert run(host, "events", env=released).returncode == 0
    old.stop()
    view = (daemon := serve()).after_polls(1)
    assert (view.codes(failed), view[repaired]["repairs"]) == (["repair_failed"], {"repaired": 1})
    assert [e["state"] for e in daemon.events() if e["kind"] == "repair"] == ["repaired", "failed"]


def test_the_marks_of_a_killed_repair_hold_the_last_release_only_for_a_time(
    host, serve, released, start_repair
):
    host.add_nvidia(2, field230=6, processes="77:1024")
    (daemon := serve()).settled()
    (running := start_repair()).says("waiting for")
    running.kill()
    daemon.stop()

    cordons = serve(env=released).settled().data["cordons"]

    assert [bool(cordon["until"]) for cordon in cordons] == [True, True]
    assert "2 cordon(s) lifted" in run(host, "uncordon", "--all", env=released).stderr


def test_no_code_that_this_release_can_store_is_unknown_to_the_last(host, released):
    """0.2.0 takes a stored code that it does not know for a fatal one."""
    script = "from nodetally.rules import RULES; print(*RULES)"
    known = output(sys.executable, "-c", script, env=host.environment(**released)).split()
    new = [
        Fault(code, source=LATCH)
        for code, rule in RULES.items()
        if code not in known and rule.ends.by
    ]

    stored = as_stored(State(faults=tuple(new)))

    assert len(new) > 5 and (stored["latches"], len(stored["later_faults"])) == ([], len(new))
