"""A capture of the fake host must replay to what the daemon on that host says."""

import gzip
import json
import re
import signal
import subprocess
import time
from typing import NamedTuple

import pytest

from rig.daemon import COMMAND, View, codes, eventually, run
from rig.host import GIB
from rig.ports import Port
from rig.vendors import FIXTURES, amd

long = pytest.mark.long


class Captured(NamedTuple):
    text: str
    view: View
    status: int


@pytest.fixture
def captured(host, cli):
    """Captures the host, and replays that where there is neither a library nor a state folder."""

    def capture(*flags, env=(), **settings):
        file = host.folder / "host.json.gz"
        done = cli("capture", "--output", file, *flags, env=env, **{"deadline": 1.5} | settings)
        assert done.exit_code == 0, done.output
        nowhere = dict.fromkeys(("LD_LIBRARY_PATH", "NODETALLY_STATE_DIR"), "/nonexistent")
        replayed = cli("replay", file, "--json", env=nowhere | {"NODETALLY_HOST_ROOT": "/"})
        assert replayed.stdout, replayed.output
        text = gzip.decompress(file.read_bytes()).decode()
        return Captured(text, View(json.loads(replayed.stdout)), replayed.exit_code)

    return capture


def verdicts(view):
    devices = {d["id"]: (d["verdict"], d["health"], d["own_fault"], codes(d)) for d in view.devices}
    return view.verdict, devices, {*codes(view.data)}, view.capacity, view.allocatable


def xid(host, gpu, number, text="pid=7, name=python, some words"):
    host.log(f"NVRM: Xid (PCI:{gpu.id[:-2]}): {number}, {text}")


def pcie_error(host, gpu, *_):
    host.log(
        f"nvidia {gpu.id}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible",
        "usb 1-1: new high-speed USB device",
        f"nvidia {gpu.id}: AER: device recovery failed",
    )


# What is done to the second of three GPUs, and a reason or a state that must come of it.
FAULTS = {
    "lost": lambda host, gpu, cli: gpu.fail(15),
    "crashed": lambda host, gpu, cli: gpu.fail("crash"),
    "timed_out": lambda host, gpu, cli: gpu.fail("hang"),
    "missing": lambda host, gpu, cli: gpu.unplug(),
    "xid_79": lambda host, gpu, cli: gpu.announce(79),
    "xid_119": lambda host, gpu, cli: xid(host, gpu, 119),
    "cordoned": lambda host, gpu, cli: cli("cordon", gpu.id),
    "version_mismatch": lambda host, gpu, cli: host.nvml.fail(18),
    "not_listed": lambda host, gpu, cli: gpu.unlist(),
    "passed_through": lambda host, gpu, cli: gpu.pass_through(),
    "read_failed": lambda host, gpu, cli: gpu.fail("none", "nvmlDeviceGetHandleByIndex_v2").fail(
        999
    ),
    "remap_failed": lambda host, gpu, cli: gpu.set(remap_failed=1),
    "remap_pending": lambda host, gpu, cli: gpu.set(remap_pending=1),
    "ecc_uncorrected": lambda host, gpu, cli: gpu.set(ecc_uncorrected=2),
    "sram_worn": lambda host, gpu, cli: gpu.set(sram_exceeded=1),
    "reset_required": lambda host, gpu, cli: gpu.set(field230=1),
    "power_brake": lambda host, gpu, cli: gpu.set(throttle=0x88),
    "pcie_narrow": lambda host, gpu, cli: gpu.set(width=4, load=90),
    "link_down": lambda host, gpu, cli: gpu.set(links_down=1),
    "compute_prohibited": lambda host, gpu, cli: gpu.set(compute_mode=2),
    "partitioned": lambda host, gpu, cli: gpu.split({0: "1g.10gb", 2: "3g.40gb"}),
    "pcie_fatal": pcie_error,
    "crippled": lambda host, gpu, cli: gpu.set(throttle=0x88, clock1=86),
    "paused": lambda host, gpu, cli: cli("pause"),
    "driver_not_loaded": lambda host, gpu, cli: host.nvml.fail(9),
    "access_denied": lambda host, gpu, cli: host.nvml.fail(4),
    "library_crashed": lambda host, gpu, cli: host.nvml.fail("crash"),
    "library_timed_out": lambda host, gpu, cli: host.nvml.fail("hang"),
}


@pytest.mark.parametrize(
    "code", [c if c == "lost" else pytest.param(c, marks=long) for c in FAULTS]
)
def test_a_fault_replays_to_the_daemons_own_verdicts(host, serve, cli, captured, code):
    _, gpu, _ = host.add_nvidia(3, field91=18, field165=1)
    host.log("Linux version 6.8.0")
    daemon = serve(grace=0, slow_after="1s" if code == "crippled" else "1h")
    daemon.until(lambda view: view.verdict == "fine")

    FAULTS[code](host, gpu, cli)
    daemon.until(lambda view: code in view.codes(gpu) and view.verdict != "unknown")

    # What holds with other names and ids holds all the more without them.
    replayed = captured("--anonymous")
    assert verdicts(replayed.view) == verdicts(daemon.view())
    assert replayed.status == cli("check").exit_code
    assert code in replayed.view.codes(gpu)


@pytest.mark.parametrize(
    "name",
    [name if name in ("metax", "amd") else pytest.param(name, marks=long) for name in FIXTURES],
)
def test_each_vendors_devices_replay_with_all_their_readings(host, show, captured, name):
    FIXTURES[name].install(host, 2)
    live = show()

    replayed = captured().view

    assert (replayed.resources, replayed.verdict) == (live.resources, "fine")
    without_times = [[d | {"reasons": codes(d)} for d in view.devices] for view in (live, replayed)]
    assert without_times[0] == without_times[1]


@long
def test_ports_checks_settings_and_a_mask_bear_on_the_replay(host, serve, cli, captured):
    first, second, excluded = host.add_nvidia(3)
    port = Port(host, "mlx5_0")
    (config := host.folder / "config.toml").write_text(
        f'exclude = ["{excluded.uuid}"]\n[limits]\nmemory = "64Gi"\nCPU = "1500m"\n'
        '[checks.disk]\ncommand = ["sh", "-c", "exit 1"]\ninterval = "50ms"'
    )
    env = {"NODETALLY_CONFIG": str(config), "CUDA_VISIBLE_DEVICES": second.uuid[:12]}
    daemon = serve(env=env)
    daemon.until(lambda view: view.data["ports"])
    port.down()
    view = daemon.until(lambda view: len(codes(view.data)) == 2)

    for flags in ((), ("--anonymous",)):
        assert verdicts(captured(*flags, env=env).view) == verdicts(view)
    assert (view.offered, view.codes(first)) == ({second.id}, ["masked"])


@long
def test_a_saved_log_brings_back_no_fault_that_was_cleared(host, serve, cli, captured):
    (gpu,) = host.add_nvidia()
    host.log("Linux version 6.8.0")
    daemon = serve()
    daemon.until(lambda view: view.verdict == "fine")
    line = f"NVRM: Xid (PCI:{gpu.id[:-2]}): 119, pid=7, name=python, Timeout"
    (log := host.folder / "dmesg").write_text(f"[{time.monotonic():.6f}] {line}")
    host.log(line)
    daemon.until(lambda view: view.verdict == "faulty")
    cli("clear", gpu.id)

    captured(kernel_log=False)

    assert cli("replay", host.folder / "host.json.gz", "--dmesg", log).exit_code == 0


@long
def test_it_says_what_it_could_not_get(host, serve, captured):
    (gpu,) = host.add_nvidia()
    daemon = serve(recovery_polls=1000)
    daemon.settled()
    gpu.fail(15)
    daemon.until(lambda view: view.verdict == "faulty")
    gpu.repair()
    daemon.until(lambda view: view.codes(gpu) == ["recovering"])
    assert "on probation" in str(captured().view.data["recording"]["cannot_tell"])

    daemon.stop()
    host.nvml.fail("hang")
    untold = captured(deadline="300ms").view.data["recording"]["cannot_tell"]
    assert "its library had not opened in time" in str(untold)


@long
def test_anonymous_leaves_no_other_name_of_the_host_and_no_line_that_it_cannot_read(
    host, serve, captured
):
    (gpu,) = host.add_nvidia()
    host.write("proc/sys/kernel/hostname", "zebra")
    host.log(f"nvidia {gpu.id}: secretjob[1234] context reset due to GPU hang")
    (config := host.folder / "config.toml").write_text(
        'node = "n1"\n[checks.a]\ncommand = ["echo", "on zebra"]\n'
        '[checks.b]\ncommand = ["/home/alice/check"]'
    )
    env = {"NODETALLY_CONFIG": str(config)}
    serve(env=env).until(lambda view: all(c["message"] for c in view.data["checks"]))

    text = captured("--anonymous", env=env).text

    assert [word for word in ("zebra", "secretjob", "alice") if word in text] == []


@pytest.mark.long
def test_with_no_daemon_a_hang_and_a_crash_are_written_down(host, captured):
    good, hung, crashing = host.add_nvidia(3)
    hung.fail("hang", "nvmlDeviceGetUtilizationRates")
    crashing.fail("crash", "nvmlDeviceGetMemoryInfo_v2")

    text, view, status = captured()

    assert [view[gpu]["verdict"] for gpu in (good, hung, crashing)] == ["fine", "unknown", "faulty"]
    assert "A call that never returned: nvmlDeviceGetUtilizationRates" in text
    calls = json.loads(text)["calls"]
    named = next(call for call in calls if call["name"] == "nvmlDeviceGetName")
    assert (named["answer"], named["seconds"] > 0, status) == (good.values["name"], True, 1)
    assert not (host.state_dir / "state.json").exists()


@long
def test_it_records_what_happens_until_it_is_interrupted(host, cli):
    gpu, other, gone = host.add_nvidia(3)
    host.log("Linux version 6.8.0")
    file, tapes = host.folder / "host.json.gz", host.folder / "tmp"
    tapes.mkdir()
    command = [*COMMAND, "capture", "--output", file, "--for", "1h", "--interval", "100ms"]

    def after_polls():
        def polls():
            return sum(t.read_text().count("GetUtilizationRates") for t in tapes.glob("*/nvidia-*"))

        goal = polls() + 40
        eventually(lambda: polls() > goal)

    with subprocess.Popen(command, env=host.environment(TMPDIR=str(tapes))) as process:
        try:
            after_polls()
            gpu.announce(48)
            xid(host, other, 119)
            after_polls()
            gone.unplug()
            after_polls()
        finally:
            process.send_signal(signal.SIGINT)

    view = View(json.loads(cli("replay", file, "--json").stdout))
    assert [view.codes(each)[0] for each in (gpu, other, gone)] == ["xid_48", "xid_119", "missing"]
    assert (view.offered, process.returncode, list(tapes.iterdir())) == (set(), 0, [])
    assert "when it was interrupted" in view.data["recording"]["cannot_tell"][0]


def test_it_holds_no_secret_runs_no_check_and_leaves_the_daemon_alone(host, serve, captured):
    host.add_nvidia()
    host.write("proc/1/environ", "PASSWORD=hunter2")
    host.log("audit: user hunter2 has logged in")
    host.state_dir.mkdir()
    (token := host.state_dir / "token.json").write_text('"hunter2"')
    (config := host.folder / "config.toml").write_text(
        f'token_file = "{token}"\n[checks.disk]\ninterval = "1h"\n'
        f'command = ["sh", "-c", "echo >>{host.folder}/runs", "--password=hunter2"]'
    )
    env = {"NODETALLY_CONFIG": str(config), "AWS_SECRET_ACCESS_KEY": "hunter2"}
    daemon = serve(env=env, client={"headers": {"Authorization": 'Bearer "hunter2"'}})
    daemon.until(lambda view: view.verdict == "fine" and view.data["checks"][0]["state"] == "ok")
    events, workers = daemon.events(), daemon.workers()

    text, view, _ = captured("--for", "300ms", env=env, interval="100ms")

    assert ("hunter2" in text, "/runs" in text, "0123456789abcdef" in text) == (False,) * 3
    assert view.data["recording"]["daemon_said"].startswith("fine")
    assert (daemon.events(), daemon.workers()) == (events, workers)
    assert (host.folder / "runs").read_text() == "\n"


@pytest.mark.long
def test_anonymous_replaces_each_name_the_same_way_throughout(host, serve, cli, captured):
    gpu, split = host.add_nvidia(2, part_number="692-2G520-0200-000")
    gpu.set(serial="1650124014249", processes="7:1024", used=GIB)
    (instance,) = split.split({0: "1g.10gb"})
    amd(host, 1)
    host.write("proc/sys/kernel/hostname", "zebra-17.corp.example")
    host.add_process(7)
    host.write("proc/7/comm", "train_llama")
    host.log("Linux version 6.8.0")
    daemon = serve(processes=True)
    daemon.until(lambda view: view.verdict == "fine")
    host.log(
        f"NVRM: GPU at PCI:{gpu.id[:-2]}: {gpu.uuid}", "NVRM: GPU Board Serial Number: 99887766"
    )
    xid(host, gpu, 119, "pid=8, name=secret_job, Timeout")
    cli("cordon", split.uuid, "--owner", "grace", "--reason", "ask ada on zebra-17")
    live = daemon.until(lambda view: "xid_119" in view.codes(gpu))
    ids = [gpu.uuid[4:12], split.uuid[-12:], instance.uuid[4:], "abc01a", str(0xABC01A)]
    names = [
        "zebra",
        "corp.example",
        "ada",
        "train_llama",
        "secret_job",
        "1650124014249",
        "99887766",
    ]

    def found(text):
        """The temporary folder's name, and `grace` as a setting, are no one's name."""
        words = {*re.findall(r"(?<![a-z])ada(?![a-z0-9])|(?<=[ \"])grace(?![a-z]|\":)", text)}
        return words | {secret for secret in (*ids, *names) if secret in text and secret != "ada"}

    assert found(captured(processes=True).text) == {*ids, *names, "grace"}
    text, view, _ = captured("--anonymous", processes=True)

    assert (found(text), verdicts(view)) == (set(), verdicts(live))
    device = view[gpu]
    assert f"GPU at PCI:{gpu.id[:-2]}: {device['uuid']}" in text
    assert (len(device["serial"]), device["part_number"]) == (13, "692-2G520-0200-000")
    assert device["processes"][0]["user"].startswith("user-")


@long
@pytest.mark.parametrize("name", ["nvidia", "NVRM", "GPU", "18"])
def test_a_host_or_a_process_named_like_our_own_words_changes_no_verdict(host, captured, name):
    gpu, good = host.add_nvidia(2, processes="7:1024", used=GIB)
    host.write("proc/sys/kernel/hostname", name)
    host.add_process(7)
    host.write("proc/7/comm", name)
    xid(host, gpu, 119, f"pid=7, name={name}, Timeout")
    gpu.set(field230=1)

    view = captured("--anonymous", processes=True).view

    assert (view.offered, "xid_119" in view.codes(gpu)) == ({good.id}, True)


def test_the_summary_and_show_give_what_a_vendors_ticket_asks_for(host, cli, captured):
    (gpu,) = host.add_nvidia(
        serial="1650124014249",
        lifetime_corrected=812,
        lifetime_uncorrected=3,
        ecc_mode=1,
        inforom="G520.0200.00.05",
    )

    summary = "\n".join(json.loads(captured().text)["summary"])

    for text in (summary, cli("show", gpu.id).stdout):
        assert re.search(r"ECC lifetime +812 corrected, 3 uncorrected", text)
        assert re.search(r"InfoROM +G520.0200.00.05", text)
        assert re.search(r"ECC mode +on", text)
        assert re.search(r"Serial +1650124014249", text)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--output", "/nonexistent/host.gz", "--for", "1h"), "cannot be written"),
        (("--output", "host.gz", "--for", "2h"), "longer than 1h"),
    ],
)
def test_wrong_usage_is_refused_before_it_begins(host, flags, cause):
    done = run(host, "capture", *flags, cwd=host.folder)

    assert (done.returncode, cause in done.stderr) == (2, True)
