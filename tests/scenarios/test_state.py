"""The state folder, in good times and bad."""

import json
import resource
import shutil
from pathlib import Path

import pytest

from nodetally.facts.stored import MAX_EVENTS

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "state-format-1"


def test_a_folder_of_format_1_opens_whole(host, serve):
    """The fixture was written by a daemon on this same fake host. Never regenerate it."""
    latched, cordoned, gone, split = host.add_nvidia(4)
    split.split({0: "3g.40gb"})
    gone.unplug()
    host.write("proc/sys/kernel/random/boot_id", "format-1")
    shutil.copytree(FORMAT_1, host.state_dir)
    daemon = serve()

    view = daemon.settled()

    assert [view.codes(gpu) for gpu in (latched, cordoned, gone)] == [
        ["xid_79"],
        ["cordoned"],
        ["missing"],
    ]
    assert (view[gone]["uuid"], view.gpus, view.data["warnings"]) == (gone.uuid, (1, 4), [])
    assert "noisy fan" in view[cordoned]["reasons"][0]["message"]
    stored = json.loads((FORMAT_1 / "events.json").read_text())["events"]
    kept, added = daemon.events()[: len(stored)], daemon.events()[len(stored) :]
    assert [{name: event[name] for name in stored[0]} for event in kept] == stored
    # What the old history tells of is not told again, and dates from then.
    assert [event for event in added if event["kind"] != "probe"] == []
    told = next(event for event in stored if event["state"] == "missing")
    assert view[gone]["reasons"][0]["since"] == told["time"]


def test_state_is_written_only_on_change(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.saved(lambda state: state["cards"] and state["cards"][0]["uuid"])
    before = (host.state_dir / "state.json").stat()

    gpu.set(temperature=60, used=2**30)
    daemon.after_polls(5)
    daemon.stop()
    serve().after_polls(3)

    after = (host.state_dir / "state.json").stat()
    assert (after.st_ino, after.st_mtime_ns) == (before.st_ino, before.st_mtime_ns)


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "cards": [{', b'{"format": 1, "cards": 7}', b"[]"]
)
def test_a_corrupt_file_is_set_aside_and_reported(host, serve, content):
    host.add_nvidia()
    host.state_dir.mkdir()
    (host.state_dir / "state.json").write_bytes(content)
    daemon = serve()

    assert daemon.settled().gpus == (1, 1)

    (aside,) = host.state_dir.glob("state.json.corrupt-*")
    assert aside.read_bytes() == content
    assert aside.name in daemon.get("/v1/probes").json()["warnings"][0]
    daemon.saved(lambda state: state["cards"])


def test_a_newer_releases_files_are_left_untouched_and_its_cordon_holds(host, serve, cli):
    cordoned, other = host.add_nvidia(2)
    host.state_dir.mkdir()
    files = [
        host.state_dir / f"{name}.json" for name in ("state", "events", f"cordon-{cordoned.uuid}")
    ]
    for file in files:
        file.write_text('{"format": 2, "cards": "in a new way"}')
    daemon = serve()

    view = daemon.settled()
    assert cli("cordon", cordoned.id).exit_code == 2
    daemon.stop()

    assert (view.offered, len(view.data["warnings"])) == ({other.id}, 3)
    assert {file.read_text() for file in files} == {'{"format": 2, "cards": "in a new way"}'}


def test_on_a_full_disk_it_carries_on_from_memory_and_catches_up(host, serve):
    gpus = host.add_nvidia(8)
    daemon = serve()
    daemon.saved(lambda state: state["cards"] and state["cards"][0]["uuid"])
    whole = (host.state_dir / "state.json").read_bytes()
    limits = resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, (len(whole) - 1, limits[1]))

    gpus[0].announce(79)

    view = daemon.until(lambda view: view.data["warnings"])
    assert "carrying on from memory" in view.data["warnings"][0]
    assert (view.gpus, daemon.metric("warnings")) == ((7, 8), 1)
    assert (host.state_dir / "state.json").read_bytes() == whole
    resource.prlimit(daemon.process.pid, resource.RLIMIT_FSIZE, limits)
    daemon.saved(lambda state: state["latches"])
    daemon.until(lambda view: not view.data["warnings"])


def test_a_folder_that_cannot_be_made_costs_only_persistence(host, serve, cli):
    host.add_nvidia()
    host.state_dir.write_text("a file is in the way")

    view = serve().until(lambda view: view.data["warnings"] and view.gpus == (1, 1))

    assert "cannot be written" in view.data["warnings"][0]
    assert cli("cordon").exit_code == 2


def test_a_second_daemon_leaves_the_folder_to_the_first(host, serve):
    serve().settled()

    assert "another daemon holds" in serve().settled().data["warnings"][0]


def test_the_history_is_bounded(host, serve):
    host.add_nvidia()
    host.state_dir.mkdir()
    old = {"time": "", "kind": "probe", "subject": "old", "state": "ok", "message": ""}
    (host.state_dir / "events.json").write_text(
        json.dumps({"format": 1, "events": [old] * MAX_EVENTS})
    )
    daemon = serve()
    daemon.settled()

    events = daemon.events()

    assert (len(events), events[-1]["subject"]) == (MAX_EVENTS, "nvidia")
