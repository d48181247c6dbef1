"""Is this GPU clean for the next job?"""

import json

import pytest

from rig import vendors
from rig.host import GIB


def test_what_counts_as_in_use_and_as_left_over(host, show):
    idle, small, full, computing, drawing, mps, unlisted, grace = host.add_nvidia(8, used=12 * GIB)
    idle.set(used=0)
    small.set(used=3 * GIB)
    computing.set(processes="77:1024")
    drawing.set(graphics_processes="77:1024")
    mps.set(mps_processes="77:1024")
    unlisted.fail(4, "nvmlDeviceGetComputeRunningProcesses_v3")
    unlisted.fail(4, "nvmlDeviceGetComputeRunningProcesses_v2")
    grace.set(c2c=1)
    (metax,), (amd,) = host.add_metax(), vendors.amd(host, 1)

    view = show()

    assert {device["id"]: device["occupancy"] for device in view.devices} == {
        **dict.fromkeys((idle.id, small.id, metax.id), "idle"),
        **dict.fromkeys((computing.id, drawing.id, mps.id), "in_use"),
        **dict.fromkeys((unlisted.id, grace.id, amd), None),
        full.id: "leftover",
    }
    assert [device["reasons"] for device in view.devices] == [[]] * 10
    assert view[computing]["processes"] is None


def test_a_driver_from_before_the_third_version_of_the_process_lists(host, show):
    (gpu,) = host.add_nvidia(processes="77:1024")
    host.nvml.install(old=True)

    device = show(processes="true")[gpu]

    assert (device["allocatable"], [p["pid"] for p in device["processes"]]) == (True, [77])


def test_in_a_process_namespace_an_empty_list_proves_nothing(host, cli):
    host.add_nvidia(used=12 * GIB)
    host.link("proc/self/ns/pid", "pid:[4026532999]")

    done = cli("check", "--idle")

    assert (done.exit_code, "may be in use" in done.stdout) == (3, True)


def test_a_clean_snapshot_is_trusted_and_an_unclean_one_is_not(host, serve, cli):
    clean, ended = host.add_nvidia(2)
    ended.set(processes="77:1024", used=12 * GIB)
    daemon = serve(interval="1h", max_age="2h")
    daemon.settled()

    assert cli("check", "--idle", "--device", clean.uuid).stdout == "OK: GPU 2/2 (H100); 1 idle\n"
    done = cli("check", "--idle", "--timeout", "2s")
    assert (done.exit_code, "no fresh reading" in done.stdout) == (3, True)


@pytest.mark.parametrize(
    ("state", "words"),
    [({"processes": "77:1024"}, "in use"), ({"used": 12 * GIB}, "holds 12.0 GiB with no process")],
)
@pytest.mark.long
def test_what_outlasts_the_grace_fails_the_check(host, serve, cli, state, words):
    (gpu,) = host.add_nvidia(**state)
    daemon = serve()
    daemon.settled()

    done = cli("check", "--idle", "--json", "--timeout", "6s")

    answer = json.loads(done.stdout)
    assert (done.exit_code, answer["status"], words in answer["summary"]) == (1, "fail", True)
    assert cli("check").exit_code == 0
    gpu.set(processes=None, used=0)
    assert cli("check", "--idle").exit_code == 0


def test_the_line_leads_with_the_gravest_finding(host, cli):
    hot, lost, gone = host.add_nvidia(3)
    hot.set(throttle=0x40)
    lost.fail(15)
    gone.unlist()

    assert cli("check").stdout.startswith(f"FAIL: {gone.id} missing (not_listed); {lost.id}")
