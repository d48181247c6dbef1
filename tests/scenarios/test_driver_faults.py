"""The library or the driver fails as a whole."""

import pytest

from rig.daemon import withdrawn

INIT = "nvmlInitWithFlags"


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
    inits = [pid for pid, mode in host.nvml.calls("init") if mode == "attach"]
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
@pytest.mark.long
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


@pytest.mark.long
def test_a_hang_of_every_gpu_becomes_the_librarys_fault_however_many_workers_it_takes(host, serve):
    gpus = host.add_nvidia(8)
    daemon = serve(deadline="300ms", grace=5)
    daemon.settled()

    for gpu in gpus:
        gpu.fail("hang")

    view = daemon.until(
        lambda view: view.verdict == "faulty", lambda view: not view.data["warnings"]
    )
    assert (view.state(), {device["recent_faults"] for device in view.devices}) == (
        "timed_out",
        {0},
    )
    for gpu in gpus:
        gpu.repair()
    view = daemon.until(lambda view: view.verdict == "fine")
    assert {device["recent_faults"] for device in view.devices} == {0}


def test_a_failure_that_only_a_trial_meets_is_reported(host, serve):
    gpu, _ = host.add_nvidia(2)
    daemon = serve(grace="1h")
    daemon.settled()
    gpu.fail("hang")
    daemon.until(lambda view: view.verdict == "unknown")

    host.nvml.fail(18, INIT)
    gpu.repair()

    daemon.until(lambda view: view.state() == "version_mismatch")


def test_data_goes_stale_while_a_poll_is_still_under_way(host, serve, cli):
    gpus = host.add_nvidia(2)
    daemon = serve(deadline="60s", max_age="1s")
    daemon.until(lambda view: view.gpus == (2, 2))

    host.nvml.fail("hang")

    view = daemon.until(lambda view: view.state() == "stale")
    withdrawn(daemon, view, gpus)
    assert cli("check").exit_code == 3
