"""A running daemon against the vendors' own tools, on real devices. Run it on an idle node.

It allocates 1 GiB on the first NVIDIA GPU and keeps it busy for a while. It changes no setting.
"""

import contextlib
import csv
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import time
from pathlib import Path
from subprocess import PIPE

import pytest

from nodetally_probes import launch
from nodetally_probes.api import Options
from nodetally_probes.worker import protocol
from rig.daemon import Daemon, eventually, exists, never_faulty, run

MIB = 2**20
FIELDS = (
    "uuid",
    "name",
    "memory.total",
    "memory.used",
    "utilization.gpu",
    "temperature.gpu",
    "power.draw",
)
LOAD = """
import ctypes as c
cuda, context, memory = c.CDLL("libcuda.so.1"), c.c_void_p(), c.c_uint64()
assert not cuda.cuInit(0) and not cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0)
assert not cuda.cuCtxSetCurrent(context)
assert not cuda.cuMemAlloc_v2(c.byref(memory), c.c_size_t(2**30))
while True:
    for _ in range(100):
        assert not cuda.cuMemsetD8_v2(memory, 1, c.c_size_t(2**30))
    assert not cuda.cuCtxSynchronize()
"""


class RealHost:
    def __init__(self, folder):
        self.folder = folder

    def environment(self):
        return {
            **os.environ,
            "NODETALLY_CONFIG": os.devnull,
            "NODETALLY_STATE_DIR": str(self.folder),
        }


@pytest.fixture
def start(tmp_path):
    daemons = []

    def start(**settings):
        settings = {"interval": 1, "deadline": 30, "max_age": 120} | settings
        daemons.append(Daemon(RealHost(tmp_path), **settings))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()


def tool(name, *arguments):
    found = shutil.which(name) and subprocess.run(
        [name, *arguments], capture_output=True, text=True
    )
    if not found or found.returncode or not found.stdout.strip():
        pytest.skip(f"no GPU here: {name} is absent or finds none")
    return found.stdout


def smi():
    """What nvidia-smi says of each GPU, by UUID."""
    text = tool("nvidia-smi", f"--query-gpu={','.join(FIELDS)}", "--format=csv,noheader,nounits")
    return {
        row["uuid"]: row for row in csv.DictReader(text.splitlines(), FIELDS, skipinitialspace=True)
    }


def cards(daemon, vendor):
    return {
        d["uuid"]: d
        for d in daemon.settled().devices
        if d["vendor"] == vendor and d["uuid"] and not d["parent"]
    }


def disagreements(daemon):
    """Readings that differ by more than they can move between two looks."""
    ours, found = cards(daemon, "nvidia"), []
    for uuid, row in smi().items():
        for field, reading, factor, tolerance in [
            ("memory.total", "memory_total_bytes", 1 / MIB, 1),
            ("memory.used", "memory_used_bytes", 1 / MIB, 16),
            ("utilization.gpu", "utilization_ratio", 100, 15),
            ("temperature.gpu", "temperature_celsius", 1, 3),
            ("power.draw", "power_watts", 1, 25),
        ]:
            value = ours[uuid]["readings"][reading]
            theirs = float(row[field]) if re.fullmatch(r"[\d.]+", row[field]) else None
            if (value is None) != (theirs is None) or (
                value is not None and abs(value * factor - theirs) > tolerance
            ):
                found.append((uuid, field, value, theirs))
    return found


def test_nvidia_at_rest_and_under_load(start):
    names = {uuid: row["name"] for uuid, row in smi().items()}
    daemon = start()
    assert {uuid: card["product"] for uuid, card in cards(daemon, "nvidia").items()} == names
    eventually(lambda: not (found := disagreements(daemon)) or print(found))
    first = next(iter(names))
    before = cards(daemon, "nvidia")[first]["readings"]["memory_used_bytes"]

    def loaded():
        assert load.poll() is None, "the CUDA load has failed"
        readings = cards(daemon, "nvidia")[first]["readings"]
        grown = before is None or readings["memory_used_bytes"] >= before + 1024 * MIB
        return grown and readings["utilization_ratio"] > 0.5 and not disagreements(daemon)

    env = {**os.environ, "CUDA_VISIBLE_DEVICES": first}
    with subprocess.Popen([sys.executable, "-c", LOAD], env=env) as load:
        try:
            eventually(loaded, 60)
        finally:
            load.kill()


def test_metax_cards_are_those_that_mx_smi_lists(start):
    lines = [line for line in tool("mx-smi", "-L").splitlines() if "GPU-" in line]

    found = cards(start(), "metax")

    assert len(found) == len(lines)
    for uuid, card in found.items():
        assert any(uuid in line and card["product"] in line for line in lines)


@contextlib.contextmanager
def worker():
    """A worker with no daemon. Yields a function that gives a request's reply and its time."""

    def ask(request):
        began = time.perf_counter()
        process.stdin.write(protocol.encode(request))
        for message in map(json.loads, process.stdout):
            assert message["kind"] != "failed", message
            if message["kind"] not in ("calling", "identified", "announced"):
                return message, 1000 * (time.perf_counter() - began)
        pytest.fail("the worker has ended")

    with subprocess.Popen(
        [*launch.COMMAND, "nvidia"], stdin=PIPE, stdout=PIPE, bufsize=0
    ) as process:
        yield ask


@pytest.mark.parametrize("cautious", [False, True])
def test_a_worker_reads_every_gpu_however_it_opens_the_library(cautious):
    """It is cautious after a hang or a crash, which drivers treat in different ways."""
    uuids = smi().keys()

    with worker() as ask:
        _, opening = ask(protocol.Open(Options("nvidia", cautious=cautious)))
        slots = ask(protocol.Request("list"))[0]["listing"]["slots"]
        reads = [ask(protocol.Request("read", slot)) for slot in slots * 13]

    first, *later = (milliseconds for _, milliseconds in reads)
    print(f"\n{len(uuids)} GPU(s), {cautious=}: a worker opens in {opening:.0f} ms;")
    print(f"its first read takes {first:.1f} ms, and later ones {statistics.median(later):.1f} ms")
    assert {(reply["failed"], reply["unheard"]) for reply, _ in reads} == {(False, None)}
    assert {reply["report"]["identity"]["uuid"] for reply, _ in reads} == uuids


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_worker_that_is_killed_or_stopped_makes_nothing_faulty(start, how):
    smi()
    daemon = start(deadline=5, grace=0)
    daemon.until(lambda view: view.verdict == "fine")

    for _ in range(3):
        workers = daemon.signal_workers(how)
        daemon.until(lambda view, workers=workers: not any(map(exists, workers)), never_faulty)
        daemon.after_polls(1, meanwhile=never_faulty)

    assert (daemon.view().verdict, daemon.has_convicted()) == ("fine", False)


def test_an_idle_gpu_passes_its_self_test(tmp_path):
    smi()

    done = run(RealHost(tmp_path), "self-test")

    assert (done.returncode, "passed" in done.stdout) == (0, True), done.stdout


def test_time_of_a_poll_without_keep_open(start):
    smi()
    daemon = start(keep_open=False)
    daemon.settled()

    views = [daemon.after_polls(0) for _ in range(5)]

    seconds = statistics.median(view.probes["nvidia"]["poll_seconds"] for view in views)
    print(f"\nwithout keep_open, a poll takes {1000 * seconds:.0f} ms")
    assert {view.state() for view in views} == {"ok"}


def test_a_sound_gpu_is_healthy(start):
    count = len(smi())

    found = cards(start(), "nvidia").values()

    assert [card["reasons"] for card in found if card["health"] != "healthy"] == []
    assert len(found) == count


def test_after_a_pause_we_hold_no_device_node(start):
    smi()
    daemon = start()
    daemon.settled()

    def held():
        pids = (daemon.process.pid, *daemon.workers())
        targets = (os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").glob("*"))
        return [target for target in targets if re.match(r"/dev/(nvidia|mx|dri|dxg)", target)]

    assert held()
    assert run(daemon.host, "pause").returncode == 0
    assert held() == []
