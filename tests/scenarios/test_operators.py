"""cordon, pause, check, wait and the history."""

import resource
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from rig.daemon import COMMAND, exists, run


def test_a_cordon_holds_at_once_and_across_a_restart(host, serve, cli):
    bad, good = host.add_nvidia(2)
    daemon = serve(interval="1h", max_age="2h")
    daemon.settled()

    assert cli("cordon", bad.uuid, "--reason", "fan\nnoise").exit_code == 0

    view = daemon.view()
    assert (view.offered, view.gpus, view[bad]["health"]) == ({good.id}, (1, 2), "healthy")
    result = cli("check")
    assert (result.exit_code, result.stdout) == (1, f"FAIL: {bad.id} Cordoned (fan\\nnoise)\n")
    daemon.stop()
    daemon = serve()
    assert daemon.settled().offered == {good.id}
    assert cli("uncordon", bad.id).exit_code == 0
    assert daemon.view().gpus == (2, 2)


def test_a_cordon_needs_no_daemon_and_follows_its_card(host, cli, show):
    bad, good = host.add_nvidia(2)
    assert "no daemon is running" in cli("cordon", bad.id).stderr

    first, second = bad.id, good.id
    for gpu in (bad, good):
        gpu.unplug()
    bad.plug(second)
    good.plug(first)

    assert show().offered == {good.id}
    cli("cordon", good.id)
    assert show().offered == set()
    cli("uncordon", good.uuid)
    cli("uncordon", bad.uuid)
    assert show().gpus == (2, 2)


def test_a_device_that_is_withheld_says_so_before_its_milder_troubles(host, cli, show):
    hot, _ = host.add_nvidia(2, throttle=0x40)
    masked = {"CUDA_VISIBLE_DEVICES": "1"}
    assert f"{hot.id} degraded (thermal_slowdown)" in cli("check", env=masked).stdout

    cli("cordon", hot.id)

    assert show().codes(hot) == ["cordoned", "thermal_slowdown"]
    assert f"{hot.id} is left out: Cordoned" in cli("export", "ray").stderr


def test_a_command_that_reaches_a_demo_by_mistake_says_so(host, serve, cli):
    serve().stop()
    demo = serve(demo=True)
    device = demo.settled().devices[0]["id"]
    assert cli("cordon", device, "--demo").exit_code == 0

    for command in ("cordon", "uncordon"):
        result = cli(command, device, "--url", demo.url)
        assert (result.exit_code, "add --demo" in result.stderr) == (3, True)


def test_a_cordoned_node_offers_nothing(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()

    cli("cordon", "--reason", "rack move")

    view = daemon.view()
    assert (set(view.allocatable.values()), view.resources["cordoned"]) == ({0}, True)
    assert cli("check").stdout == "FAIL: node cordoned: rack move\n"
    assert cli("uncordon", gpu.id).exit_code == 1
    assert cli("uncordon").exit_code == 0
    assert daemon.view().gpus == (1, 1)


def test_a_mark_that_the_daemon_cannot_see_is_a_failure(host, serve, cli):
    host.add_nvidia()
    daemon = serve()
    elsewhere = host.folder / "elsewhere"

    result = cli("cordon", "--state-dir", elsewhere, "--listen", f"127.0.0.1:{daemon.port}")

    assert (result.exit_code, list(elsewhere.iterdir())) == (3, [])
    assert "does not read" in result.stderr


@pytest.mark.parametrize(
    "arguments",
    [
        ("cordon", "0000:99:00.0"),
        ("cordon", "../../x"),
        ("cordon", ""),
        ("pause", "--for", "0"),
        ("pause", "--for", "soon"),
    ],
)
def test_a_wrong_mark_is_refused(host, cli, arguments):
    host.add_nvidia()

    assert cli(*arguments).exit_code == 2
    assert not host.state_dir.exists()


def test_pause_returns_once_no_worker_is_left_and_resume_looks_anew(host, serve, cli, show):
    gpus = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    workers = daemon.workers()

    assert cli("pause", "--for", "10m").exit_code == 0

    assert not any(map(exists, workers))
    assert len(host.nvml.calls("shutdown")) == len(host.nvml.calls("init"))
    for view in (daemon.view(), show("--local")):
        assert (view.state(), view.gpus, view.codes(gpus[0])) == ("paused", (0, 2), ["paused"])
    assert cli("check").exit_code == 3
    daemon.stop()
    daemon = serve()
    assert daemon.settled().state() == "paused"
    assert len(host.nvml.calls("init")) == 1
    host.add_nvidia()
    assert cli("resume").exit_code == 0
    daemon.until(lambda view: view.gpus == (3, 3))


@pytest.mark.long
def test_a_pause_interrupts_a_hung_poll_and_ends_by_itself(host, serve, cli):
    host.add_nvidia()
    daemon = serve(deadline="60s")
    daemon.settled()
    host.nvml.fail("hang")

    assert cli("pause", "--for", "5s").exit_code == 0

    host.nvml.repair()
    daemon.until(lambda view: view.gpus == (1, 1))
    states = [event["state"] for event in daemon.events() if event["subject"] == "nvidia"]
    assert states == ["ok", "paused", "ok"]


def test_check_drains_only_for_faults_of_devices_in_capacity(host, cli):
    hot, dead, _ = host.add_nvidia(3)
    hot.set(throttle=0x40)
    dead.fail(15)

    failed = cli("check")
    passed = cli("check", "--exclude", dead.id, env={"CUDA_VISIBLE_DEVICES": "0"})

    assert (failed.exit_code, failed.stdout) == (1, f"FAIL: {dead.id} unhealthy (lost)\n")
    assert passed.exit_code == 0
    assert passed.stdout == f"OK: GPU 1/2 (H100); {hot.id} degraded (thermal_slowdown)\n"


def test_a_daemon_that_should_be_there_and_is_not_means_could_not_tell(host, serve, cli):
    host.add_nvidia()
    daemon = serve()
    daemon.settled()

    daemon.process.send_signal(signal.SIGSTOP)
    frozen = cli("check", "--timeout", "200ms")
    daemon.stop(signal.SIGKILL)

    for result in (frozen, cli("check")):
        assert (result.exit_code, result.stdout[:8]) == (3, "UNKNOWN:")
    assert cli("wait", "--timeout", "200ms").exit_code == 3
    shown = cli("show")
    assert (shown.exit_code, "H100" in shown.stdout) == (0, True)
    assert "probing this host instead" in shown.stderr
    assert cli("check", "--local").exit_code == 0


def test_wait_returns_when_the_driver_arrives(host, serve, cli):
    host.add_nvidia()
    host.nvml.fail(9)
    serve().settled()

    timed_out = cli("wait", "--for", "ready", "--timeout", "2s")
    with subprocess.Popen([*COMMAND, "wait", "--for", "ready"], env=host.environment()) as waiting:
        host.nvml.repair()

    assert (timed_out.exit_code, waiting.returncode) == (1, 0)
    assert "nvidia driver_not_loaded" in timed_out.stderr


def test_the_history_says_why_a_gpu_was_lost_and_outlasts_a_restart_and_a_storm(host, serve):
    bad, busy = host.add_nvidia(2)
    daemon = serve(interval="1h", max_age="2h")
    daemon.settled()
    bad.announce(79)
    for _ in range(1500):
        busy.announce(13)
    daemon.until(lambda view: view[busy]["event_counts"] == {"xid_13": 1500})
    daemon.stop()

    events = serve().events()

    lost = next(event for event in events if event["state"] == "unhealthy")
    assert (lost["subject"], lost["codes"]) == (bad.id, ["xid_79"])
    assert "fallen off the bus" in lost["message"]
    assert [event["state"] for event in events].count("xid_13") == 1


def test_a_command_aimed_at_another_daemon_leaves_this_nodes_cordon(host, serve, cli, show):
    host.add_nvidia()
    cli("cordon")
    other = serve(state_dir=host.folder / "other")

    for command in ("cordon", "uncordon"):
        assert cli(command, "--url", other.url).exit_code == 3
        assert show().resources["cordoned"]


def test_a_daemon_out_of_descriptors_forgets_neither_cordons_nor_the_host(host, serve, cli):
    gpu, _ = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    cli("cordon", gpu.id)
    before = daemon.view().resources

    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (3, 1024))

    daemon.until(lambda view: len(view.data["warnings"]) >= 2, lambda v: v.resources == before)
    resource.prlimit(daemon.process.pid, resource.RLIMIT_NOFILE, (1024, 1024))
    daemon.until(lambda view: not view.data["warnings"])


@pytest.mark.parametrize("width", [3, pytest.param(8, marks=pytest.mark.long)])
@pytest.mark.long
def test_commands_at_once_all_succeed(host, serve, width):
    gpus = host.add_nvidia(width)
    daemon = serve()
    daemon.settled()

    def at_once(*commands):
        with ThreadPoolExecutor(len(commands)) as pool:
            results = list(pool.map(lambda command: run(host, *command), commands))
        assert [result.stderr for result in results if result.returncode] == []
        return daemon.view().offered

    first, *others = (gpu.id for gpu in gpus)
    assert at_once(*[("cordon", first)] * width) == set(others)
    assert at_once(*[("uncordon", first)] * 2, *(("cordon", id) for id in others)) == {first}
    if width > 3:
        assert len(at_once(*(("uncordon", id) for id in others))) == width
        at_once(*[("cordon", first), ("uncordon", first), ("clear", first)] * 4)
        assert at_once(*[("pause",)] * width) == set()


def swap(one, other):
    first, second = one.id, other.id
    for gpu in (one, other):
        gpu.unplug()
    one.plug(second)
    other.plug(first)


def test_uncordon_by_address_is_about_the_card_that_is_there_now(host, cli, show):
    one, other = host.add_nvidia(2)
    for gpu in (one, other):
        cli("cordon", gpu.id)
    swap(one, other)

    for lifted in (1, 0):
        said = cli("uncordon", one.id).stderr
        assert f"{lifted} cordon(s) lifted; still cordoned: {other.id}" in said
        assert show().offered == {one.id}


def test_a_cordon_whose_card_has_left_is_lifted_by_its_old_names(host, cli, show):
    by_address, by_uuid, moved = gpus = host.add_nvidia(3)
    for gpu in gpus:
        cli("cordon", gpu.id)
    for gpu in gpus:
        gpu.unplug()
    vacated = moved.id
    moved.plug(host.new_address())

    assert "1 cordon(s) lifted" in cli("uncordon", by_address.id.removeprefix("0000:")).stderr
    assert "1 cordon(s) lifted" in cli("uncordon", by_uuid.uuid).stderr
    assert cli("uncordon", vacated).exit_code == 2
    assert show().codes(moved) == ["cordoned"]
