"""`repair --follow`, which has no person to stop it."""

import json

import pytest

from rig.daemon import eventually
from rig.repair import script, until_fails

pytestmark = pytest.mark.long


def test_a_card_comes_back_once_its_job_has_ended_and_a_monitor_has_let_go(
    host, serve, smi, start_repair
):
    bad, _ = host.add_nvidia(2)
    bad.set(processes="77:1024")
    smi.monitors.append("dcgm")
    follower = start_repair("--follow", grace="100ms")
    follower.says("no answer from")
    until_fails(daemon := serve(), bad)
    follower.says("waiting for")
    assert smi.calls == []

    bad.set(processes=None)
    eventually(lambda: (daemon.metric("device_repairs_total", outcome="blocked") or 0) >= 3, 60)
    smi.monitors.clear()

    daemon.until(lambda view: view.gpus == (2, 2), timeout=60)
    follower.terminate()
    assert (follower.wait(60), smi.resets) == (0, [[bad.id]])


def test_it_tries_twice_in_a_day_whatever_is_restarted(host, serve, smi, start_repair):
    bad, _ = host.add_nvidia(2)
    bad.set(field230=1)
    smi.during = lambda cards: bad.set(field230=1) and None
    daemon = serve()
    (follower := start_repair("--follow", grace="100ms")).says("tried twice in a day")
    follower.kill()
    daemon.stop()
    host.reboot()
    daemon = serve()

    start_repair("--follow").says("tried twice in a day")

    assert (len(smi.resets), daemon.view().gpus) == (2, (1, 2))
    file = host.state_dir / "repairs.json"
    record = json.loads(file.read_text())
    record["attempts"][0]["time"] = "2001-01-01T00:00:00.000Z"
    smi.during = lambda cards: None
    (draft := host.folder / "aged").write_text(json.dumps(record))
    draft.replace(file)
    daemon.until(lambda view: view.gpus == (2, 2))


def test_a_fault_of_every_card_reboots_the_node_twice_in_a_day(host, serve, start_repair):
    host.add_nvidia(3, field230=2)
    reboot = json.dumps([script(host, 'echo >>"$0.ran"')])

    for words in ("reboot requested", "reboot requested", "tried twice in a day"):
        host.reboot()
        daemon = serve()
        (follower := start_repair("--follow", repair__reboot=reboot)).says(words)
        follower.kill()
        daemon.stop()

    assert (host.folder / "site.ran").read_text() == "\n\n"


def test_a_card_that_still_works_is_taken_only_while_it_is_idle(host, serve, smi, start_repair):
    (gpu,) = host.add_nvidia(remap_pending=1, processes="77:1024")
    (daemon := serve()).settled()

    start_repair("--follow").says("waiting for")

    daemon.after_polls(5, meanwhile=lambda view: view.gpus == (1, 1))
    gpu.set(processes=None)
    daemon.until(lambda view: view[gpu]["repairs"] == {"repaired": 1} and view.gpus == (1, 1))


@pytest.mark.parametrize(
    ("case", "words"),
    [("enforce", "enforce is false, or this would repair"), ("cordon", "a person may be at work")],
)
def test_it_holds_back(host, serve, smi, start_repair, cli, case, words):
    host.add_nvidia(field230=1)
    (daemon := serve(enforce=case != "enforce")).settled()
    if case == "cordon":
        cli("cordon")

    start_repair("--follow").says(words)

    assert (daemon.after_polls(10).state(), smi.calls) == ("ok", [])


def test_a_persons_cordon_stops_a_reboot_that_is_waiting(host, serve, start_repair, cli):
    bad, busy = host.add_nvidia(2)
    bad.set(field230=2)
    busy.set(processes="77:1024")
    serve().settled()
    reboot = json.dumps([script(host, 'echo >>"$0.ran"')])
    (follower := start_repair("--follow", repair__reboot=reboot)).says("waiting for")

    cli("cordon", "--reason", "do not touch")
    busy.set(processes=None)

    follower.says("is not repaired: it is cordoned")
    assert not (host.folder / "site.ran").exists()


def test_a_split_card_that_works_is_left_alone(host, serve, smi, start_repair):
    host.add_nvidia(ecc_uncorrected=1)[0].split({0: "3g.40gb"})
    serve().settled()

    start_repair("--follow").says("a reset may remove its partitions")

    assert smi.calls == []
