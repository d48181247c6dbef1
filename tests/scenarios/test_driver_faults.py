"""The library or the driver fails as a whole."""

import signal

import pytest

from rig import unkillable
from rig.daemon import eventually

INIT = "nvmlInitWithFlags"


def withdrawn(daemon, view, gpus):
    assert view.gpus == (0, len(gpus))
    for gpu in gpus:
        assert view[gpu]["health"] == "unknown"
        assert set(view[gpu]["readings"].values()) == {None}
        assert daemon.metric("device_temperature_celsius", device=gpu.id) is None
    assert [daemon.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert daemon.metric("probe_up", probe="nvidia") == 0


@pytest.mark.parametrize(
    ("fault", "state"),
    [
        (None, "no_library"),
        (9, "driver_not_loaded"),
        (18, "version_mismatch"),
        (4, "access_denied"),
        (999, "failed"),
        ("crash", "crashed"),
        ("hang", "timed_out"),
    ],
)
def test_each_driver_failure_is_its_own_state_and_heals_by_itself(host, serve, cli, fault, state):
    gpus = host.add_nvidia(2)
    host.nvml.fail(fault, INIT) if fault else host.nvml.uninstall()
    daemon = serve(init_deadline=2)

    view = daemon.until(lambda view: view.state() == state)

    withdrawn(daemon, view, gpus)
    assert view.probes["nvidia"]["message"]
    assert view[gpus[0]]["reasons"][0]["remedy"] == view.probes["nvidia"]["remedy"] != ""
    result = cli("check")
    assert (result.exit_code, result.stdout) == (1, f"FAIL: nvidia {state}\n")
    host.nvml.repair()
    host.nvml.install()
    daemon.until(lambda view: view.gpus == (2, 2))
    inits = [pid for pid, _ in host.nvml.calls("init")]
    assert len(inits) == len(set(inits))


def test_an_upgrade_underneath_is_seen_though_the_old_library_still_answers(host, serve):
    gpus = host.add_nvidia(2)
    host.write(
        "proc/driver/nvidia/version", "NVRM version: NVIDIA UNIX Kernel Module  580.65.06  Sun"
    )
    daemon = serve()
    daemon.settled()

    host.nvml.set(driver="590.48.01").fail(18, INIT).install()

    view = daemon.until(lambda view: view.state() == "version_mismatch")
    withdrawn(daemon, view, gpus)
    assert "library 590.48.01, kernel module 580.65.06" in view.probes["nvidia"]["message"]
    assert view[gpus[0]]["uuid"] == gpus[0].uuid
    host.nvml.repair()
    assert daemon.until(lambda view: view.gpus == (2, 2))[gpus[0]]["driver_version"] == "590.48.01"


@pytest.mark.parametrize("everything", [True, False], ids=["every call", "devices and init"])
def test_revoked_access_is_not_read_as_broken_or_absent_gpus(host, serve, everything):
    gpus = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()

    for gpu in gpus:
        gpu.values["fault"] = 999
    host.nvml.fail(999, None if everything else INIT)

    view = daemon.until(lambda view: view.state() == "access_denied")
    withdrawn(daemon, view, gpus)
    assert "container" in view.probes["nvidia"]["remedy"]


@pytest.mark.parametrize("everything", [True, False], ids=["every call", "every device"])
def test_a_library_that_hangs_as_a_whole_withdraws_all_and_spares_other_vendors(
    host, serve, everything
):
    gpus = host.add_nvidia(3)
    tpus = set(host.add_tpus(2))
    daemon = serve(init_deadline=2, deadline=1)
    daemon.until(lambda view: len(view.offered) == 5)

    for scope in [host.nvml] if everything else gpus:
        scope.values["fault"] = "hang"
    host.nvml.save()

    view = daemon.until(lambda view: view.state() == "timed_out", lambda view: tpus <= view.offered)
    withdrawn(daemon, view, gpus)
    for scope in [host.nvml, *gpus]:
        scope.repair()
    daemon.until(lambda view: view.gpus == (3, 3))


def test_data_goes_stale_while_a_poll_is_still_under_way(host, serve, cli):
    gpus = host.add_nvidia(2)
    daemon = serve(deadline="60s", max_age="1s")
    daemon.until(lambda view: view.gpus == (2, 2))

    host.nvml.fail("hang")

    view = daemon.until(lambda view: view.state() == "stale")
    withdrawn(daemon, view, gpus)
    assert cli("check").exit_code == 3


def main_worker(daemon, host, but=()):
    def newest():
        pid = host.nvml.calls("init")[-1][0]
        return pid not in but and daemon.workers().count(pid) and pid

    return eventually(newest)


def test_a_device_is_not_retried_while_its_worker_lives_even_across_a_restart(host, serve):
    good, bad = host.add_nvidia(2, traced=1)
    daemon = serve()
    daemon.settled()
    unkillable.hold(stuck := main_worker(daemon, host))
    try:
        bad.fail("wedge", "nvmlDeviceGetPowerUsage")
        daemon.until(lambda view: view.codes(bad) == ["timed_out"])
        bad.repair()
        daemon.after_polls(10, meanwhile=lambda view: view.offered == {good.id})
        assert daemon.stop() == 0
        daemon = serve()
        daemon.settled()
        daemon.after_polls(10, meanwhile=lambda view: view.offered == {good.id})
        assert {pid for pid, key in host.nvml.calls("attach") if key == bad.key} == {stuck}
    finally:
        unkillable.release(stuck)
    daemon.until(lambda view: view.gpus == (2, 2))


def test_stuck_workers_never_pile_up_even_across_a_restart(host, serve, cli):
    gpus = host.add_nvidia(3)
    daemon = serve()
    daemon.settled()
    stuck = []
    try:
        for gpu in gpus[1:]:
            unkillable.hold(worker := main_worker(daemon, host, but=stuck))
            stuck.append(worker)
            gpu.fail("wedge")
            daemon.until(lambda view, gpu=gpu: gpu.id not in view.offered)
        withdrawn(daemon, daemon.until(lambda view: view.state() == "stuck"), gpus)
        assert cli("pause").exit_code == 3
        cli("resume")
        daemon.stop(signal.SIGKILL)
        daemon = serve()
        assert (
            daemon.until(lambda view: view.state() == "stuck").probes["nvidia"]["worker_starts"]
            == 0
        )
        assert [pid for pid, _ in host.nvml.calls("init")] == stuck
    finally:
        for gpu in gpus:
            gpu.repair()
        for pid in stuck:
            unkillable.release(pid)
    daemon.until(lambda view: view.gpus == (3, 3))
