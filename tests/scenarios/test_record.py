"""Looking back: what broke, since when, under whose job, and who did what about it."""

import json
import signal

import pytest

from rig.daemon import eventually
from rig.host import GIB

pytestmark = pytest.mark.long

SERIAL = "1654922001234"
ADA = {"SUDO_USER": "ada"}


def story(daemon, subject=None):
    events = daemon.events()
    return [(e["subject"], e["state"]) for e in events if subject in (None, e["subject"])]


def states(daemon, subject):
    return [state for _, state in story(daemon, subject)]


def test_a_fault_can_be_found_after_a_pause_a_reset_a_clear_and_a_reboot(host, serve, cli):
    gpu, _ = host.add_nvidia(2)
    gpu.set(serial=SERIAL, part_number="692-2G520", vbios="96.00.74", processes=f"77:{GIB}")
    host.add_process(77, "0::/system.slice/slurmstepd.scope/job_4711/step_0")
    host.write("sys/bus/pci/slots/5/address", gpu.id[:-2])
    daemon = serve(processes=True)
    daemon.settled()

    gpu.fail(15).set(processes=None)
    began = daemon.until(lambda view: view.gpus == (1, 2))[gpu]["reasons"][0]["since"]
    cli("pause", env=ADA)
    gpu.repair()
    cli("resume", env=ADA)
    daemon.until(lambda view: view.gpus == (2, 2))
    cli("clear", SERIAL, env=ADA)
    daemon.stop()
    host.reboot()
    daemon = serve(processes=True)
    daemon.settled()

    events = json.loads(cli("events", SERIAL, "--json").stdout)["events"]
    assert [event["codes"] for event in events] == [["lost"], ["recovering"], [], []]
    fault, _, recovery, cleared = events
    assert (fault["time"], fault["uuid"], fault["serial"]) == (began, gpu.uuid, SERIAL)
    assert [(w["kind"], w["id"], w["user"]) for w in fault["workloads"]] == [
        ("slurm", "4711", "ada")
    ]
    assert (recovery["state"], cleared["state"], cleared["by"]) == ("healthy", "cleared", "ada")
    acts = [(e["state"], e["by"]) for e in daemon.events() if e["kind"] == "node"]
    assert acts == [("paused", "ada"), ("resumed", "ada"), ("rebooted", None)]
    assert {subject for subject, _ in story(daemon)} == {gpu.id, "gpu-17", "nvidia"}
    daemon.stop()
    ticket = " ".join(cli("show", gpu.uuid, env={"COLUMNS": "400"}).stdout.split())
    clock = began[:19].replace("T", " ")
    for fact in (SERIAL, "692-2G520", "96.00.74", "Slot 5", "580.65.06", clock, "slurm 4711 (ada)"):
        assert fact in ticket
    assert "It has recovered" in ticket


def test_a_standing_fault_keeps_its_time_and_is_told_once(host, serve):
    latched, read, gone = host.add_nvidia(3)
    gone.set(serial=SERIAL)
    daemon = serve()
    daemon.settled()
    latched.announce(79)
    read.set(field230=1)
    gone.unplug()
    before = daemon.until(lambda view: view.gpus == (0, 3) and view.codes(gone) == ["missing"])
    told = story(daemon)

    daemon.stop(signal.SIGKILL)
    daemon = serve()
    after = daemon.after_polls(3)

    assert [after[gpu]["reasons"] for gpu in (latched, read, gone)] == [
        before[gpu]["reasons"] for gpu in (latched, read, gone)
    ]
    assert (story(daemon), after[gone]["serial"]) == (told, SERIAL)


def test_a_reboot_a_new_driver_and_a_new_card_are_recorded(host, serve):
    cured, old = host.add_nvidia(2, serial=None)
    old.set(serial=SERIAL)
    daemon = serve()
    daemon.settled()
    cured.announce(79)
    old.announce(79)
    daemon.until(lambda view: view.gpus == (0, 2))
    daemon.stop()

    host.reboot()
    old.unplug()
    (new,) = host.add_nvidia(address=old.id, serial="42")
    host.nvml.set(driver="590.44.01")
    daemon = serve()
    daemon.until(lambda view: view.gpus == (2, 2))

    assert states(daemon, "gpu-17") == ["rebooted"]
    assert states(daemon, "nvidia") == ["ok", "driver_changed"]
    assert states(daemon, cured.id) == ["xid_79", "unhealthy", "healthy"]
    assert states(daemon, old.id) == ["xid_79", "unhealthy", "replaced", "healthy"]
    for name, wanted in {
        SERIAL: ["xid_79", "unhealthy", "replaced"],
        new.uuid: ["replaced", "healthy"],
    }.items():
        events = daemon.get("/v1/events", params={"device": name}).json()["events"]
        assert [event["state"] for event in events] == wanted


def test_a_new_cards_first_fault_is_not_told_under_the_old_cards_serial(host, serve):
    (old,) = host.add_nvidia(serial=SERIAL)
    daemon = serve()
    daemon.settled()
    daemon.stop()
    host.reboot()
    old.unplug()
    (new,) = host.add_nvidia(address=old.id, serial="42")
    host.log(f"NVRM: Xid (PCI:{new.id[:-2]}): 79, GPU has fallen off the bus.")
    host.nvml.set(init_us=300_000)

    daemon = serve()
    daemon.after_polls(1)

    faults = [(e["state"], e["serial"]) for e in daemon.events() if "xid_79" in e["codes"]]
    assert ("unhealthy", "42") in faults and SERIAL not in dict(faults).values()


def test_acts_have_their_own_time_and_a_pause_that_expires_is_told(host, serve, cli):
    (gpu,) = host.add_nvidia()
    cli("cordon", gpu.id)
    daemon = serve()
    since = daemon.settled()[gpu]["reasons"][0]["since"]
    assert (daemon.events()[0]["state"], daemon.events()[0]["time"]) == ("cordoned", since)

    cli("pause", "--for", "2s", env=ADA)
    eventually(lambda: "resumed" in states(daemon, "gpu-17"))
    cli("resume", env=ADA)

    acts = [(e["state"], e["by"]) for e in daemon.events() if e["kind"] == "node"]
    assert acts == [("paused", "ada"), ("resumed", None)]


def test_the_history_is_filtered_and_a_bad_filter_is_refused(host, serve, cli):
    first, second = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    first.announce(79)
    daemon.until(lambda view: view.gpus == (1, 2))
    cli("cordon", second.id)
    last = daemon.events()[-1]

    def chosen(**query):
        return daemon.get("/v1/events", params=query).json()["events"]

    assert chosen(device=second.uuid) == chosen(since=last["time"]) == [last]
    assert chosen(since="2h") == daemon.events()
    assert chosen(since="2999-01-01T02:00:00+02:00") == []
    assert [event["state"] for event in chosen(device=first.id, limit=1)] == ["unhealthy"]
    for query in ({"since": "yesterday"}, {"since": "7"}, {"device": "0000:99:00.0"}):
        assert daemon.get("/v1/events", params=query).status_code == 422
    assert cli("events", "--since", "yesterday").exit_code == 2


def test_each_owners_cordon_stands_by_itself(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    cli("cordon", gpu.id, "--reason", "fan noise", env=ADA)
    for owner in ("burn-in", "firmware"):
        cli("cordon", gpu.id, "--owner", owner)

    said = cli("uncordon", gpu.id, "--owner", "burn-in").stderr

    assert f"still cordoned: {gpu.id}" in said
    cordons = daemon.view().data["cordons"]
    assert ([c["owner"] for c in cordons], cordons[0]["by"]) == ([None, "firmware"], "ada")
    assert cli("uncordon", gpu.id, "--owner", "").exit_code == 2
    assert "longer already (fan noise)" in cli("cordon", gpu.id, "--for", "1s").stderr
    assert daemon.view().gpus == (0, 1)
    assert "2 cordon(s) lifted" in cli("uncordon", gpu.id, env=ADA).stderr
    assert (daemon.view().gpus, daemon.events()[-1]["by"]) == ((1, 1), "ada")


def test_a_cordon_expires(host, serve, cli):
    brief, lasting = host.add_nvidia(2)
    daemon = serve(interval="1h", max_age="3h")
    daemon.settled()

    cli("cordon", lasting.id, "--for", "2h")
    cli("cordon", brief.id, "--for", "2s")

    daemon.until(lambda view: view.offered == {brief.id})
    assert daemon.events()[-1]["message"] == "Expired"


@pytest.mark.parametrize("command", ["cordon", "uncordon", "clear", "show", "events"])
def test_an_index_is_refused_with_the_ids(host, cli, command):
    gpus = host.add_nvidia(2)

    result = cli(command, "1")

    assert result.exit_code == 2
    assert all(gpu.id in result.stderr for gpu in gpus) and "indexes shift" in result.stderr


def test_a_serial_that_two_chips_of_a_board_share_names_neither(host, cli):
    gpus = host.add_nvidia(2, serial=SERIAL)

    result = cli("cordon", SERIAL)

    assert result.exit_code == 2
    assert all(gpu.id in result.stderr for gpu in gpus)
