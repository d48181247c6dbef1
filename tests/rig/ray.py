"""Real Ray nodes, started by `nodetally ray-start`, with Ray's outbound probes switched off."""

import contextlib
import functools
import json
import os
import re
import secrets
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from rig.daemon import COMMAND, eventually
from rig.programs import free_port, program, running

# The switch that keeps Ray from finding its address through a public one also makes its command
# line refuse a second node. This lifts the refusal there alone, and leaves the switch as it is.
LAUNCHER = f"""#!{sys.executable}
import types
from ray.scripts import scripts
constants = {{**vars(scripts.ray_constants), "ENABLE_RAY_CLUSTER": True}}
scripts.ray_constants = types.SimpleNamespace(**constants)
scripts.main()
"""
DRIVER = """
import json, os, pathlib, subprocess, sys, threading, time, ray
ray.init(sys.argv[1], logging_level="error", log_to_driver=False)

@ray.remote(num_cpus=0)
class Gate:
    def __init__(self): self.entered, self.open = [], False
    def enter(self, devices): self.entered.append(devices)
    def state(self): return self.entered, self.open
    def release(self): self.open = True

def occupy(count, admitted, **demand):
    '''Start tasks that stay until released. Returns what the admitted saw, then what all did.'''
    gate = Gate.remote()

    @ray.remote(num_cpus=0, **demand)
    def task():
        ray.get(gate.enter.remote(os.environ.get("CUDA_VISIBLE_DEVICES")))
        while not ray.get(gate.state.remote())[1]: pass

    def entered(): return ray.get(gate.state.remote())[0]
    tasks = [task.remote() for _ in range(count)]
    while len(entered()) < admitted: pass
    # The wait ends only by its timeout: time in which a task too many would be admitted.
    assert not ray.wait(tasks, timeout=2)[0]
    together = entered()
    gate.release.remote()
    ray.get(tasks)
    return together, entered()

def nodes():
    return [(node["Resources"], node["Labels"]) for node in ray.nodes() if node["Alive"]]

def gpus():
    return sum(resources.get("GPU", 0) for resources, _ in nodes())

def is_draining():
    return bool(ray._private.state.state.get_draining_nodes())

def seconds_to_deadline():
    # As Ray Train reads it. With no deadline it is far in the past.
    return min(ray._private.state.state.get_draining_nodes().values()) / 1000 - time.time()

def node_ids():
    return sorted(node["NodeID"] for node in ray.nodes() if node["Alive"])

@ray.remote(num_cpus=0, num_gpus=1, max_retries=0)
def work(file, child):
    if child:
        # Ray itself ends a worker's direct children, so this one is a grandchild.
        subprocess.run(["sh", "-c", f"sleep 600 & echo $! >{file}.child"], start_new_session=True)
    file.with_suffix(".draft").write_text(os.environ["CUDA_VISIBLE_DEVICES"])
    file.with_suffix(".draft").rename(file.with_suffix(".started"))
    while not file.with_suffix(".release").exists(): time.sleep(0.05)

submitted = {}

def submit(file, child):
    submitted[file] = work.remote(pathlib.Path(file), child)

@ray.remote(num_cpus=0, num_gpus=1, max_retries=0, max_calls=0)
def note_start(file, seconds):
    with open(file, "a") as starts:
        starts.write(f"{time.time()} {os.environ['CUDA_VISIBLE_DEVICES']}\\n")
    time.sleep(seconds)

def keep_busy(file, seconds):
    def feed(tasks=()):
        while True:
            more = [note_start.remote(file, seconds) for _ in range(20 - len(tasks))]
            _, tasks = ray.wait([*tasks, *more])
    threading.Thread(target=feed, daemon=True).start()

def outcome(file, seconds):
    try: return ray.get(submitted[file], timeout=seconds) or "finished"
    except ray.exceptions.GetTimeoutError: return "not ended"
    except ray.exceptions.RayError: return "failed"

for line in sys.stdin:
    print("=", json.dumps(eval(line)), flush=True)
"""
ANSWER = re.compile(r"^= (.*)\n", re.MULTILINE)


class Task:
    """A task on one GPU, which runs until it is released."""

    def __init__(self, cluster, child=False):
        """With `child`, it starts a process in a session of its own."""
        self.cluster, self.file = cluster, cluster.folder / secrets.token_hex(4)
        cluster.ask(f"submit('{self.file}', {child})")

    @property
    def child(self):
        return int(self.file.with_suffix(".child").read_text())

    @property
    def device(self):
        """None until it has started."""
        started = self.file.with_suffix(".started")
        return started.read_text() if started.exists() else None

    def outcome(self, seconds=60):
        return self.cluster.ask(f"outcome('{self.file}', {seconds})")

    def finish(self):
        self.file.with_suffix(".release").touch()
        return self.outcome()


class Cluster:
    def __init__(self, host, stack):
        program("ray")
        self.host, self.stack, self.size = host, stack, 0
        # Ray's socket paths must be short.
        self.folder = Path(tempfile.mkdtemp(prefix="ray"))
        stack.callback(shutil.rmtree, self.folder, ignore_errors=True)
        # Ray asks cloud metadata only while this file is absent.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        (self.folder / "bin").mkdir()
        (launcher := self.folder / "bin/ray").write_text(LAUNCHER)
        launcher.chmod(0o755)
        self.port = free_port()
        self.env = host.environment(
            PATH=f"{launcher.parent}{os.pathsep}{os.environ['PATH']}",
            HOME=str(self.folder),
            RAY_TMPDIR=str(self.folder),
            RAY_USAGE_STATS_ENABLED="0",
            RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
            RAY_AUTH_TOKEN=secrets.token_hex(32),
            PYTHONUNBUFFERED="1",
            TPU_ACCELERATOR_TYPE="v6e-4",
            TPU_NAME="fake",
            TPU_WORKER_ID="0",
            TPU_TOPOLOGY="2x2",
        )

    def wrap_launcher(self):
        """Make `ray` a shell script that does not exec."""
        script = self.folder / "bin/ray"
        real = script.rename(script.with_name("real-ray"))
        script.write_text(f'#!/bin/sh\n{real} "$@"\nexit $?\n')
        script.chmod(0o755)

    def intercept_drains(self, script):
        """Run some shell before each `ray drain-node`."""
        wrapper = self.folder / "bin/ray"
        real = wrapper.rename(wrapper.with_name("real-ray"))
        lines = ["#!/bin/sh", f'if [ "$1" = drain-node ]; then {script}; fi', f'exec {real} "$@"']
        wrapper.write_text("\n".join(lines))
        wrapper.chmod(0o755)

    def launch(self, *arguments):
        """`ray-start` for the head, or after that for another node."""
        role = ["--head", f"--port={self.port}", "--include-dashboard=false"]
        role = [f"--address=127.0.0.2:{self.port}"] if self.size else role
        self.size += 1
        common = ["--node-ip-address=127.0.0.2", "--object-store-memory=100000000"]
        command = [*COMMAND, "ray-start", *role, *common, "--disable-usage-stats", *arguments]
        log = self.folder / f"node{self.size}.log"
        return self.stack.enter_context(running(log, *command, env=self.env))

    def start(self, *arguments):
        """Start a node, and wait until it is up. Returns what it has printed."""
        return self.launch("--block", *arguments).says("Ray runtime started")

    def follow(self, *arguments):
        """Likewise with `--follow`. Returns the process."""
        process = self.launch("--follow", "--num-cpus=1", *arguments)
        process.says("Ray runtime started")
        return process

    @functools.cached_property
    def _driver(self):
        command = [sys.executable, "-c", DRIVER, f"127.0.0.2:{self.port}"]
        log = self.folder / "driver.log"
        return self.stack.enter_context(running(log, *command, env=self.env, stdin=subprocess.PIPE))

    def ask(self, expression):
        """Evaluate an expression in the driver, which stays attached to the head."""
        driver = self._driver
        asked = len(ANSWER.findall(driver.log))
        driver.stdin.write(f"{expression}\n".encode())
        driver.stdin.flush()
        eventually(lambda: ANSWER.findall(driver.log)[asked:] or driver.poll() is not None, 120)
        assert driver.poll() is None, driver.log
        return json.loads(ANSWER.findall(driver.log)[asked])

    def has_gpus(self, count):
        eventually(lambda: self.ask("gpus()") == count, 90)

    def run(self, count, **options):
        """Submit tasks, and wait until they have started."""
        tasks = [Task(self, **options) for _ in range(count)]
        eventually(lambda: all(task.device for task in tasks), 90)
        return tasks

    def keep_busy(self, seconds):
        """Keep tasks of this length queued, for one GPU each."""
        (self.folder / "starts").touch()
        self.ask(f"keep_busy('{self.folder}/starts', {seconds})")

    def starts(self):
        """When the latest of those tasks began, and on which device."""
        lines = (self.folder / "starts").read_text().split("\n")[-200:-1]
        return [(float(at), device) for at, device in map(str.split, lines)]

    def processes(self):
        """The ids of the processes that have this cluster's folder in their environment."""
        found = set()
        for file in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if f"RAY_TMPDIR={self.folder}\0".encode() in file.read_bytes():
                    found.add(int(file.parent.name))
        return found - {self._driver.pid}

    def raylet_of_head(self):
        for pid in self.processes():
            with contextlib.suppress(OSError):
                words = Path(f"/proc/{pid}/cmdline").read_text().split("\0")
                if words[0].endswith("/raylet") and "--head" in words:
                    return pid
        raise AssertionError("the head has no raylet")


@contextlib.contextmanager
def cluster(host):
    with contextlib.ExitStack() as stack:
        yield Cluster(host, stack)
