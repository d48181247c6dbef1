"""The kernel log over time: old lines, restarts, cures, and logs that cannot be read."""

import json
import os
import shutil
import time
from datetime import datetime
from pathlib import Path

import pytest

from rig.daemon import eventually

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "state-format-1"
RELOAD = "NVRM: loading NVIDIA UNIX Open Kernel Module for x86_64  580.65.06"


def xid(gpu, number, text="pid=77, name=python3, it went wrong"):
    return f"NVRM: Xid (PCI:{gpu.id[:-2]}): {number}, {text}"


def read_to_the_end(host, daemon, gpu):
    """The view once every line so far has been read."""
    before = daemon.settled()[gpu]["event_counts"].get("xid_13", 0)
    host.log(xid(gpu, 13))
    return daemon.until(lambda view: view[gpu]["event_counts"].get("xid_13", 0) > before)


def test_a_fault_while_the_daemon_was_down_is_found_with_its_line_and_its_time(host, serve):
    gpu, other = host.add_nvidia(2)
    host.log("Linux version 6.12.0")
    first = serve()
    first.settled()
    first.stop()
    before = time.time()
    host.log(line := xid(gpu, 48))
    after = time.time()

    view = serve().settled()

    (reason,) = view[gpu]["reasons"]
    assert (view.offered, reason["code"], line in reason["message"]) == ({other.id}, "xid_48", True)
    assert before - 0.2 < datetime.fromisoformat(reason["since"]).timestamp() < after + 0.2


def test_a_fault_heard_from_both_the_log_and_the_library_is_one(host, serve):
    fatal, harmless = host.add_nvidia(2)
    host.log("Linux version 6.12.0")
    daemon = serve()
    daemon.after_polls(1)

    host.log(xid(harmless, 145, "RLW_RXPIPE Nonfatal XC0 i0 Link 13 (0x0409a0c2 0x00000008)"))
    harmless.announce(145)
    fatal.announce(79)
    daemon.until(lambda view: view.codes(fatal))
    host.log(xid(fatal, 79))

    view = daemon.until(lambda view: "kernel log" in view[fatal]["reasons"][0]["message"])
    assert (view.codes(fatal), view[fatal]["event_counts"]) == (["xid_79"], {"xid_79": 1})
    assert (view.codes(harmless), view[harmless]["event_counts"]) == ([], {"xid_145": 1})
    assert [e["state"] for e in daemon.events() if e["kind"] == "signal"].count("xid_79") == 1


@pytest.mark.parametrize("cure", ["clear", "reload", "reboot"])
@pytest.mark.long
def test_a_cured_fault_does_not_come_back_at_a_restart_but_a_new_one_counts(host, serve, cli, cure):
    (gpu,) = host.add_nvidia()
    host.log("Linux version 6.12.0")
    daemon = serve()
    daemon.settled()
    host.log(xid(gpu, 48))
    daemon.until(lambda view: not view.offered)

    if cure == "clear":
        assert cli("clear", gpu.id).exit_code == 0
    elif cure == "reload":
        host.log(RELOAD)
    else:
        host.reboot()
        host.log("Linux version 6.12.0")
    if cure != "reboot":
        daemon.until(lambda view: view.offered)
    daemon.stop()
    daemon = serve()

    assert read_to_the_end(host, daemon, gpu).codes(gpu) == []
    assert [e["state"] for e in daemon.events() if e["kind"] == "signal"].count("xid_48") == 1
    host.log(xid(gpu, 48))
    assert daemon.until(lambda view: not view.offered).codes(gpu) == ["xid_48"]


def test_an_old_cure_cures_no_later_fault_whatever_the_clocks_say(host, serve):
    (gpu,) = host.add_nvidia(field230=None)
    # The kernel's clock is ahead of ours, so at each start these lines seem to be of that instant.
    host.log(RELOAD, xid(gpu, 48), ago=-600)

    for _ in ("first run", "restart"):
        daemon = serve()
        assert daemon.settled().codes(gpu) == ["xid_48"]
        daemon.stop()


def test_an_xid_from_before_the_first_run_withdraws_only_where_nvml_agrees(host, serve):
    cured, broken, silent = host.add_nvidia(3)
    broken.set(field230=1)
    silent.set(field230=None)
    host.log(*(xid(gpu, 48) for gpu in (cured, broken, silent)), ago=30)

    for _ in ("first run", "restart"):
        daemon = serve()
        view = daemon.settled()
        assert (view.offered, view[cured]["health"]) == ({cured.id}, "degraded")
        daemon.stop()


def test_a_clear_stored_by_the_first_release_covers_the_lines_older_than_its_file(host, serve):
    cleared, *_ = host.add_nvidia(4, field230=None)
    host.write("proc/sys/kernel/random/boot_id", "format-1")
    shutil.copytree(FORMAT_1, host.state_dir)
    mark = host.state_dir / f"clear-{cleared.id}.json"
    os.utime(mark, (time.time() - 20,) * 2)
    host.log(xid(cleared, 48), ago=30)
    host.log(xid(cleared, 95), ago=10)

    assert set(serve().settled().codes(cleared)) == {"xid_79", "xid_95"}


def test_only_whole_lines_of_the_kernels_own_count(host, serve):
    (gpu,) = host.add_nvidia()
    host.log("Linux version 6.12.0")
    daemon = serve()
    daemon.settled()

    host.log(xid(gpu, 79), priority=12)
    host.log(xid(gpu, 79), flag="+")
    host.log(f"a context follows\n DEVICE={xid(gpu, 79)}")
    assert read_to_the_end(host, daemon, gpu).codes(gpu) == []

    host.log(xid(gpu, 79), flag="-,caller=T1234")
    daemon.until(lambda view: not view.offered)


def test_a_log_that_cannot_be_read_is_a_note_until_it_can(host, serve, cli):
    (gpu,) = host.add_nvidia()
    daemon = serve()

    assert daemon.settled().data["warnings"] == []
    status = daemon.get("/v1/probes").json()["kernel_log"]
    assert (status["state"], "dev/kmsg: No such file" in status["note"]) == ("unreadable", True)
    assert (daemon.metric("kernel_log_up"), cli("check").exit_code) == (0, 0)
    findings = json.loads(cli("doctor", "--json").stdout)["findings"]
    assert [f["level"] for f in findings if f["subject"] == "kernel log"] == ["note"]

    read_to_the_end(host, daemon, gpu)
    assert daemon.metric("kernel_log_up") == 1


def test_it_can_be_turned_off(host, show):
    (gpu,) = host.add_nvidia(field230=None)
    host.log(xid(gpu, 79))

    assert (show().gpus, show(kernel_log="false").gpus) == ((0, 1), (1, 1))


def test_a_flood_is_counted_as_is_an_overrun_and_a_fault_within_it_is_heard(host, serve):
    noisy, dead = host.add_nvidia(2)
    host.log("Linux version 6.12.0")
    daemon = serve()
    daemon.settled()

    host.log(*[xid(noisy, 13)] * 20_000)
    for _ in range(7):
        next(host.log_sequence)
    host.log(xid(dead, 79), *[xid(noisy, 13)] * 20_000)

    view = daemon.until(lambda view: view[noisy]["event_counts"] == {"xid_13": 40_000})
    assert (view.offered, daemon.metric("kernel_log_lost_records_total")) == ({noisy.id}, 7)
    assert len(daemon.events()) < 10


@pytest.mark.skipif(not os.access("/dev/kmsg", os.R_OK), reason="/dev/kmsg cannot be read")
def test_the_real_device_is_read_to_its_end(host, serve):
    host.link("dev/kmsg", "/dev/kmsg")
    daemon = serve()

    status = eventually(
        lambda: (s := daemon.view().data["kernel_log"])["state"] != "starting" and s
    )

    if "not permitted" in status["note"]:
        pytest.skip("this user lacks CAP_SYSLOG")
    assert (status["state"], daemon.view().data["health"]) == ("ok", "healthy")
