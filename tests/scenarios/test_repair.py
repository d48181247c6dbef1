"""`nodetally repair`: what it returns to service, and what it leaves alone."""

import json
import os
import stat

import pytest

from rig import vendors
from rig.daemon import eventually
from rig.repair import script, until_fails

long = pytest.mark.long


def attempts(daemon):
    return [(e["subject"], e["state"]) for e in daemon.events() if e["kind"] == "repair"]


def test_a_gpu_is_reset_proven_and_offered_while_its_neighbour_works_on(host, serve, smi, repair):
    bad, busy = host.add_nvidia(2, persistence=1)
    busy.set(processes="77:1024")
    host.install_cuda()
    daemon = serve()
    until_fails(daemon, bad)
    seen = []
    smi.during = lambda cards: seen.append(daemon.view())
    test = script(host, 'echo "$@" >"$0.ran"')

    result = repair(bad.uuid, repair__test=json.dumps([test, "{uuid}", "at={address}"]))

    assert result.returncode == 0, result.stdout + result.stderr
    assert (smi.resets, bad.values["persistence"]) == ([[bad.id]], 1)
    assert (host.folder / "site.ran").read_text() == f"{bad.uuid} at={bad.id}\n"
    assert "the self-test has passed" in result.stdout
    assert result.stdout.endswith(f"{bad.id}: in service\n")
    assert (seen[0][busy]["verdict"], seen[0].codes(busy)) == ("unknown", ["let_go"])
    view = daemon.view()
    assert (view.gpus, view.data["cordons"], view[bad]["recent_faults"]) == ((2, 2), [], 1)
    assert attempts(daemon) == [(bad.id, "repaired")]
    story = [event["state"] for event in daemon.events()]
    assert story.index("paused") < story.index("resumed") < story.index("repaired")
    assert daemon.metric("device_repairs_total", device=bad.id, outcome="repaired") == 1
    daemon.stop()
    daemon = serve()
    assert (daemon.after_polls(1).gpus, attempts(daemon)) == ((2, 2), [(bad.id, "repaired")])


@pytest.mark.parametrize(
    ("values", "xid", "status", "words"),
    [
        ({}, None, 0, "it needs no reset"),
        ({"throttle": 0x40}, None, 0, "it needs no reset"),
        ({"remap_failed": 1}, 95, 1, "Replace the card"),
        ({"field230": 1}, 79, 1, "xid_79 needs a reboot"),
        ({"ecc_uncorrected": 1}, 151, 1, "restart the virtual machine"),
        ({"compute_mode": 2, "remap_pending": 1}, None, 1, "a reset is not its remedy"),
        ({"processes": "77:1024"}, 95, 3, "is not idle"),
    ],
)
def test_a_card_that_must_not_be_reset_is_not(host, serve, smi, repair, values, xid, status, words):
    gpu, _ = host.add_nvidia(2)
    gpu.set(**values)
    (daemon := serve()).settled()
    if xid:
        until_fails(daemon, gpu, xid)

    result = repair(gpu.id, "--wait", "0")

    assert (result.returncode, smi.calls) == (status, [])
    assert words in result.stdout
    assert daemon.view().data["cordons"] == []


def test_a_suspect_is_not_reset(host, serve, smi, repair):
    gpu, _ = host.add_nvidia(2)
    gpu.set(remap_pending=1)
    (daemon := serve(deadline="300ms", grace="1h")).settled()
    gpu.fail("hang")
    daemon.until(lambda view: "timed_out" in view.codes(gpu))

    assert (repair(gpu.id).returncode, smi.calls) == (3, [])


def test_a_dry_run_prints_the_plan_and_changes_nothing(host, serve, smi, repair):
    gpu, _ = host.add_nvidia(2)
    gpu.set(processes="77:1024")
    until_fails(daemon := serve(), gpu)

    result = repair("--dry-run")

    assert (result.returncode, smi.calls, daemon.view().data["marks"]) == (0, [], [])
    assert f"nvidia-smi --gpu-reset -i {gpu.uuid}\n" in result.stdout
    assert "it would now wait for" in result.stdout


# What happens inside the reset, and the words for it.
SETBACKS = {
    "still asks": (lambda host, gpu: gpu.set(field230=1), "reset_required"),
    "remap still pending": (lambda host, gpu: gpu.set(remap_pending=1), "remap_pending"),
    "the same Xid": (
        lambda host, gpu: host.log(f"NVRM: Xid (PCI:{gpu.id[:-2]}): 95, pid=7"),
        "xid_95",
    ),
    "another card": (lambda host, gpu: gpu.set(uuid=host.new_uuid("GPU")), "and was GPU-"),
    "bad memory": (lambda host, gpu: gpu.set(stuck_high=2**32 - 1), "the self-test has failed"),
    "a launch fails": (lambda host, gpu: gpu.fail(719, "cuCtxSynchronize"), "self-test has failed"),
}


@long
@pytest.mark.parametrize("setback", SETBACKS)
def test_a_card_that_is_not_proven_stays_out(host, serve, smi, repair, setback):
    bad, good = host.add_nvidia(2, persistence=1)
    good.set(processes="77:1024")
    host.install_cuda()
    until_fails(daemon := serve(), bad)
    act, words = SETBACKS[setback]
    smi.during = lambda cards: act(host, bad) and None

    result = repair(bad.id)

    assert (result.returncode, words in result.stdout) == (1, True), result.stdout
    view = daemon.after_polls(4)
    assert (view.offered, "repair_failed" in view.codes(bad)) == ({good.id}, True)
    assert attempts(daemon) == [(bad.id, "failed")]


@long
@pytest.mark.parametrize("test", ["exit 226", "sleep 60", None])
def test_only_a_repair_that_passes_ends_a_failed_site_test(host, serve, smi, repair, cli, test):
    (gpu,) = host.add_nvidia()
    host.install_cuda()
    gpu.set(field230=1)
    (daemon := serve()).settled()
    command = json.dumps([script(host, test) if test else "/no/such/test"])

    assert repair(repair__test=command, repair__test_timeout="1s").returncode == 1

    assert cli("self-test").exit_code == 0
    daemon.stop()
    host.reboot()
    view = (daemon := serve()).after_polls(4)
    assert (view.codes(gpu), view[gpu]["verdict"]) == (["repair_failed"], "faulty")
    assert repair(gpu.id, repair__test='["true"]').returncode == 0
    assert daemon.view().gpus == (1, 1)


@long
@pytest.mark.parametrize("ending", ["reboot", "clear"])
def test_a_failed_reset_keeps_even_a_mild_case_out(host, serve, smi, repair, cli, ending):
    (gpu,) = host.add_nvidia(remap_pending=1, persistence=1)
    (daemon := serve()).settled()
    smi.during = lambda cards: (255, "1 device did not complete reset successfully")

    result = repair()

    assert (result.returncode, gpu.values["persistence"]) == (1, 1)
    assert "did not complete reset" in daemon.view()[gpu]["why"]
    if ending == "clear":
        cli("clear", gpu.id)
    else:
        daemon.stop()
        host.reboot()
        daemon = serve()
    daemon.until(lambda view: view.gpus == (1, 1))


@long
@pytest.mark.parametrize("is_refused", [False, True])
def test_a_card_that_works_is_not_lost_to_a_reset_that_is_refused_or_does_not_help(
    host, serve, smi, repair, is_refused
):
    gpu, _ = host.add_nvidia(2, field91=18, fabric_state=3)
    if is_refused:
        gpu.set(virtualization=2, ecc_uncorrected=1).split({0: "1g.10gb"})
    else:
        gpu.set(links_down=4)
    daemon = serve()
    daemon.until(lambda view: view[gpu]["health"] == "degraded")

    result = repair(init_deadline="1s")

    assert (result.returncode, smi.resets) == (0, [] if is_refused else [[gpu.id]]), result.stdout
    assert ("was refused" if is_refused else "the self-test could not run") in result.stdout
    assert (daemon.view().gpus, attempts(daemon)) == ((2, 2), [(gpu.id, "failed")])


def test_a_program_that_blocks_the_reset_is_named(host, serve, smi, repair):
    bad, good = host.add_nvidia(2, persistence=1)
    until_fails(daemon := serve(), bad)
    smi.monitors.append(opens(host, 4242, "nv-hostengine", "/dev/nvidia0"))
    opens(host, 4243, "python", "/dev/nvidia1")

    result = repair()

    assert (result.returncode, bad.values["persistence"]) == (3, 1)
    assert "blocked by nv-hostengine (pid 4242); stop that" in result.stdout
    view = daemon.until(lambda view: view.offered == {good.id})
    assert (view.codes(bad), attempts(daemon)) == (["xid_95"], [(bad.id, "blocked")])


def opens(host, pid, name, *files):
    host.write(f"proc/{pid}/comm", name)
    for number, file in enumerate(files):
        host.link(f"proc/{pid}/fd/{number}", file)
    return pid


def in_a_container(host):
    if os.geteuid():
        pytest.skip("making a device file needs root")
    for file in (host.root / "dev/nvidia0", other := host.folder / "container/dev/gpu"):
        file.parent.mkdir(parents=True, exist_ok=True)
        os.mknod(file, stat.S_IFCHR | 0o600, os.makedev(195, 0))
    opens(host, 50, "python", other)


HOLDERS = {
    "open": lambda host: opens(host, 50, "python", "/dev/nvidia0"),
    "by another path": in_a_container,
    "mapped": lambda host: host.write("proc/50/maps", "1-2 rw-s 0 00:05 9      /dev/nvidia0"),
    "nobody": lambda host: None,
}


@long
@pytest.mark.parametrize("holder", HOLDERS)
def test_proc_decides_for_a_card_that_cannot_be_asked(host, serve, smi, repair, holder):
    lost, _ = host.add_nvidia(2, persistence=1)
    (daemon := serve()).settled()
    lost.fail(15)
    daemon.until(lambda view: view.codes(lost) == ["lost"])
    opens(host, 40, "nvidia-persiste", "/dev/nvidia0")
    opens(host, 41, "python3", "/dev/nvidia0", f"{host.state_dir}/.worker-nvidia-0")
    opens(host, 42, "python", "/dev/nvidia1", "/dev/nvidia01", "/dev/nvidiactl")
    HOLDERS[holder](host)

    result = repair(lost.id, "--wait=0")

    expected = (0, [[lost.id]], False) if holder == "nobody" else (3, [], True)
    assert (result.returncode, smi.resets, "pid 50" in result.stdout) == expected, result.stdout
    assert lost.values["persistence"] == 1


@long
@pytest.mark.parametrize("case", ["V100", "A100 with no Fabric Manager", "bus", "MetaX", "reboot"])
def test_what_reaches_further_waits_for_the_whole_node(host, serve, smi, start_repair, case):
    links = dict(field91=6, name="Tesla V100-SXM2-32GB", capability_major=7)
    if case.startswith("A100"):
        links = dict(field91=12, name="NVIDIA A100-SXM4-80GB", capability_major=8)
        host.write("proc/70/comm", "nv-fabricmanage")
    add = host.add_metax if case == "MetaX" else host.add_nvidia
    bad, busy = add(2, **(links if "100" in case else {}))
    busy.set(processes="77:1024")
    (daemon := serve()).after_polls(20, "metax" if case == "MetaX" else "nvidia")
    if case.startswith("A100"):
        (host.root / "proc/70/comm").unlink()
        smi.has_fabric_manager = False
        daemon.until(lambda view: view.data["reasons"])
    fault = {"bus": {"field230": 6}, "reboot": {"field230": 2}, "MetaX": {"unavailable": "a hang"}}
    bad.set(**fault.get(case, {"field230": 1}))
    daemon.until(lambda view: view[bad]["verdict"] == "faulty")
    command = script(host, 'echo "$@" >"$0.ran"')
    os.link(command, host.folder / "bin/mx-smi")

    running = start_repair(repair__reboot=json.dumps([command]))
    running.says("waiting for")

    assert (daemon.view().resources["cordoned"], smi.calls) == (True, [])
    assert not list(host.folder.rglob("*.ran"))
    busy.set(processes=None)
    if case == "MetaX":
        eventually((host.folder / "bin/mx-smi.ran").exists)
        bad.set(unavailable=None)
    if case == "reboot":
        assert (running.wait(60), (host.folder / "site.ran").exists()) == (1, True)
        assert daemon.view().resources["cordoned"]
        daemon.stop()
        host.reboot()
        bad.set(field230=0)
        daemon = serve()
    else:
        assert running.wait(60) in ((0, 1) if case == "MetaX" else (0,)), running.log
        assert smi.resets == {"bus": [[bad.id]], "MetaX": []}.get(case, [[bad.id, busy.id]])
    daemon.until(lambda view: busy.id in view.offered)


def test_an_xid_that_the_policy_makes_fatal_is_repaired_like_one(host, serve, cli):
    (gpu,) = host.add_nvidia()
    until_fails(serve(policy__xid_94="unhealthy"), gpu, 94)

    assert "so a repair would" in cli("repair", "--dry-run").stdout


def test_the_plan_for_other_vendors(host, cli):
    (alone, _) = host.add_nvidia(2, field91=12, name="NVIDIA A100-SXM4-80GB", capability_major=8)
    alone.set(field230=1)
    (amd,) = vendors.amd(host, 1)
    host.write(f"{host.function(amd)}/ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : P")

    plans = [cli("repair", "--dry-run", card).stdout for card in (alone.id, amd)]

    assert "cordon the card" in plans[0]
    assert "cordon the node" in plans[1]
    assert f"amd-smi reset --gpureset --gpu {amd}\n" in plans[1]


@long
def test_nobody_elses_cordon_or_pause_is_lifted(host, serve, smi, repair, cli):
    bad, other = host.add_nvidia(2)
    until_fails(daemon := serve(), bad)
    cli("pause")
    assert (repair(bad.id).returncode, smi.calls, daemon.view().state()) == (3, [], "paused")
    cli("resume")
    daemon.until(lambda view: view.state() == "ok")
    for card in (bad, other):
        cli("cordon", card.id, "--reason", "mine")

    result = repair(bad.id)

    assert (result.returncode, result.stdout.endswith("held: Cordoned (mine)\n")) == (0, True)
    assert [cordon["reason"] for cordon in daemon.view().data["cordons"]] == ["mine"] * 2


@long
def test_one_repair_runs_at_a_time_and_lifting_its_cordon_stops_it(
    host, serve, smi, repair, start_repair, cli
):
    busy, idle = host.add_nvidia(2, field230=1)
    busy.set(processes="77:1024")
    serve().settled()
    (first := start_repair(busy.id)).says("waiting for")

    second = repair(idle.id)
    cli("uncordon", busy.id)

    assert (second.returncode, "another repair is running" in second.stderr) == (3, True)
    assert (first.wait(60), smi.calls) == (3, [])


@pytest.mark.parametrize(
    ("value", "words"),
    [('["test", "{serial}"]', "{serial} would not be filled in"), ("dcgmi diag", "give a list")],
)
def test_a_wrong_command_is_refused(cli, value, words):
    result = cli("check-config", repair__test=value)

    assert (result.exit_code, words in result.stderr) == (2, True)


def test_a_name_from_the_driver_cannot_become_a_flag(host, cli):
    (gpu,) = host.add_nvidia(field230=1)
    gpu.set(uuid="--all")

    assert "none is known" in cli("repair", "--dry-run", gpu.id).stdout


@long
def test_a_card_that_has_failed_the_self_test_must_pass_one(host, serve, smi, repair):
    (gpu,) = host.add_nvidia(stuck_high=2**32 - 1)
    host.install_cuda()
    until_fails(daemon := serve(), gpu)
    assert repair().returncode == 1
    (host.folder / "lib/libcuda.so.1").unlink()

    result = repair()

    assert (result.returncode, "cannot run now" in result.stdout) == (1, True)
    assert daemon.view().gpus == (0, 1)


@long
def test_a_job_that_starts_after_the_last_poll_is_not_reset_under(host, serve, smi, start_repair):
    (gpu,) = host.add_nvidia(field230=1, processes="77:1024")
    serve().settled()
    opens(host, 40, "nv-hostengine", "/dev/nvidia0")
    (running := start_repair(repair__reset='["true"]')).says("waiting for")

    opens(host, 78, "python", "/dev/nvidia0")
    gpu.set(processes=None)

    assert (running.wait(60), "just started (python (pid 78))" in running.log) == (3, True)


@long
def test_a_restart_of_the_daemon_costs_the_repair_nothing(host, serve, smi, start_repair):
    host.add_nvidia(remap_pending=1)
    (daemon := serve()).settled()
    smi.during = lambda cards: daemon.stop() and None
    (running := start_repair()).says("reading it again")

    daemon = serve()

    assert (running.wait(60), daemon.view().gpus) == (0, (1, 1)), running.log


@long
def test_partitions_that_a_reset_has_removed_are_told_of(host, serve, smi, repair):
    (gpu,) = host.add_nvidia(ecc_uncorrected=1)
    gpu.split({0: "3g.40gb", 1: "3g.40gb"})
    serve().settled()
    smi.during = lambda cards: gpu.split({}) and None

    result = repair()

    assert (result.returncode, "removed 2 partition(s)" in result.stdout) == (1, True)


@long
def test_a_card_that_was_never_read_is_reset_alone(host, serve, smi, repair):
    lost, *_ = host.add_nvidia(3, field91=18, fabric_state=3, persistence=1)
    lost.fail(15)
    host.write(f"proc/driver/nvidia/gpus/{lost.id}/information", "Device Minor: \t 0")
    (daemon := serve()).until(lambda view: view[lost]["verdict"] == "faulty")

    result = repair(lost.id)

    assert (result.returncode, smi.resets, daemon.view().gpus) == (0, [[lost.id]], (3, 3))


@pytest.mark.parametrize("obstacle", ["there is no mx-smi", "a virtual machine may be using"])
@pytest.mark.long
def test_no_node_is_cordoned_for_a_repair_that_cannot_begin(host, serve, repair, obstacle):
    if "mx-smi" in obstacle:
        host.add_metax(unavailable="a hang")
    else:
        host.add_nvidia(2, field230=6)[1].pass_through()
    (daemon := serve()).settled()

    result = repair()

    assert (result.returncode, obstacle in result.stdout) == (3, True)
    assert "cordoned" not in {event["state"] for event in daemon.events()}


@long
def test_a_second_repair_leaves_the_cordon_of_a_reboot_that_is_due(host, serve, repair):
    host.add_nvidia(field230=2)
    (daemon := serve()).settled()

    for command in ('["true"]', '["false"]'):
        assert repair(repair__reboot=command).returncode == 1

    assert daemon.view().resources["cordoned"]
