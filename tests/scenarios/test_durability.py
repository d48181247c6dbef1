"""What was shown is stored, whatever the disk and the daemon's end are like."""

import errno
import json
import signal
import subprocess

import pytest

from rig.daemon import COMMAND, eventually
from rig.libc import FOR_EVER, Libc


@pytest.fixture
def libc(host):
    return Libc(host)


def leftovers(host):
    return [*host.state_dir.glob(".draft-*"), *host.state_dir.glob("*.previous")]


def at_rest(daemon):
    daemon.settled()
    daemon.saved(lambda state: state["cards"] and all(card["uuid"] for card in state["cards"]))
    eventually(lambda: not leftovers(daemon.host))
    return daemon


@pytest.mark.parametrize(
    "how", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.long)]
)
def test_latches_and_their_history_outlast_an_end_just_as_they_show(host, serve, libc, how):
    gpus = host.add_nvidia(2)
    daemon = at_rest(serve(env=libc.env))
    libc.set(fsync=1500, rename=50)

    # The second comes while the first is being flushed.
    for gpu in gpus:
        etag = daemon.get("/v1/resources").headers["etag"]
        gpu.announce(79)
        assert daemon.get("/v1/resources?wait=20", headers={"If-None-Match": etag}).is_success
    daemon.stop(how)

    stored = json.loads((host.state_dir / "events.json").read_text())["events"]
    assert [e["subject"] for e in stored if e["state"] == "xid_79"] == [gpu.id for gpu in gpus]
    view = serve().settled()
    assert [view.codes(gpu) for gpu in gpus] == [["xid_79"]] * 2
    eventually(lambda: not leftovers(host))


def test_a_power_cut_before_the_flush_leaves_the_older_state(host, serve, libc):
    gone, other = host.add_nvidia(2)
    daemon = at_rest(serve(env=libc.env))
    history = daemon.events()
    libc.set(fsync=FOR_EVER)
    for xid in (79, 48):
        other.announce(xid)
        daemon.until(lambda view, xid=xid: f"xid_{xid}" in view.codes(other))
    daemon.stop(signal.SIGKILL)

    # The new names have reached the disk, and the data has not.
    for name in ("state.json", "events.json"):
        (host.state_dir / name).write_bytes(b"")
    host.reboot()
    gone.unplug()
    daemon = serve()

    view = daemon.settled()
    assert (view.codes(gone), view[gone]["uuid"]) == (["missing"], gone.uuid)
    assert daemon.events()[: len(history)] == history
    assert "the version before it is used" in view.data["warnings"][0]
    daemon.saved(lambda state: len(state["cards"]) == 2)
    eventually(lambda: not leftovers(host))


def test_a_flush_that_fails_is_a_warning_and_is_tried_again(host, serve, libc):
    (gpu,) = host.add_nvidia()
    daemon = at_rest(serve(env=libc.env))
    libc.set(fsync_errno=errno.ENOSPC)

    gpu.announce(79)

    daemon.until(lambda view: any("No space left" in w for w in view.data["warnings"]))
    assert (host.state_dir / "state.json.previous").exists()
    libc.set(fsync_errno=0)
    daemon.until(lambda view: not view.data["warnings"] and not leftovers(host))


def test_a_hung_disk_holds_back_no_fault_and_is_caught_up_with(host, serve, libc):
    gpus = host.add_nvidia(4)
    daemon = at_rest(serve(env=libc.env))
    libc.set(rename=FOR_EVER, opendir=FOR_EVER, open=FOR_EVER)

    for left, gpu in ((3, gpus[0]), (2, gpus[1])):
        gpu.announce(79)
        daemon.until(lambda view, left=left: view.gpus == (left, 4))
    # A lost GPU has a new worker started, which would take a lock file.
    gpus[2].fail(15)
    daemon.until(lambda view: view.gpus == (1, 4) and view.probes["nvidia"]["worker_starts"] > 2)

    daemon.until(lambda view: any("state.json blocks" in w for w in view.data["warnings"]))
    assert daemon.get("/healthz").status_code == 200
    libc.set(rename=0, opendir=0, open=0)
    daemon.saved(lambda state: len(state["latches"]) == 2)
    daemon.until(lambda view: not view.data["warnings"])


@pytest.mark.parametrize("sweeper", ["daemon", "command"])
def test_a_killed_commands_draft_is_removed_and_a_live_ones_is_not(host, serve, cli, libc, sweeper):
    host.add_nvidia()
    libc.set(fsync=FOR_EVER)
    with subprocess.Popen([*COMMAND, "cordon"], env=host.environment(**libc.env)) as command:
        try:
            libc.entered("fsync")
            (draft,) = leftovers(host)
            daemon = serve() if sweeper == "daemon" else None
            assert daemon.after_polls(2) if daemon else cli("pause").exit_code == 0
            assert draft.exists()
        finally:
            command.kill()

    if not daemon:
        cli("resume")
    eventually(lambda: not draft.exists())


def test_a_successor_takes_the_folder_over_and_keeps_both_daemons_latches(host, serve, cli):
    cleared, theirs, ours = host.add_nvidia(3)
    first = at_rest(serve())
    cleared.announce(79)
    first.until(lambda view: view.gpus == (2, 3))
    # A scenario of its own gives the second daemon a queue of events of its own.
    (scenario := host.folder / "second.scenario").symlink_to(host.nvml.scenario)
    (events := host.folder / "second.scenario.events").touch()
    second = serve(env={"FAKE_NVML": str(scenario)})
    assert "another daemon holds" in second.settled().data["warnings"][0]

    theirs.announce(48)
    events.write_text(f"{ours.key} 8 119\n")
    first.until(lambda view: view.codes(theirs) == ["xid_48"])
    second.until(lambda view: view.codes(ours) == ["xid_119"])
    first.process.send_signal(signal.SIGSTOP)
    assert cli("clear", cleared.id, "--url", second.url).exit_code == 0
    first.stop(signal.SIGKILL)

    second.until(lambda view: not view.data["warnings"])
    assert "xid_48" in cli("check").stdout
    second.stop(signal.SIGKILL)
    third = serve()
    view = third.settled()
    assert [view.codes(gpu) for gpu in (cleared, theirs, ours)] == [[], ["xid_48"], ["xid_119"]]
    signals = [event["state"] for event in third.events() if event["kind"] == "signal"]
    assert sorted(signals) == ["xid_119", "xid_48", "xid_79"]
