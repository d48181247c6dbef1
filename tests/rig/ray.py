"""Real Ray nodes, started by `nodetally ray-start`, with Ray's outbound probes switched off."""

import contextlib
import json
import os
import secrets
import shutil
import sys
import tempfile
from pathlib import Path

from rig.daemon import COMMAND, eventually
from rig.programs import free_port, output, program, running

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
import json, os, sys, ray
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

print(json.dumps(eval(sys.argv[2])))
"""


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

    def start(self, *arguments):
        """Start the head, or after that another node."""
        role = ["--head", f"--port={self.port}", "--include-dashboard=false"]
        role = [f"--address=127.0.0.2:{self.port}"] if self.size else role
        self.size += 1
        log = self.folder / f"node{self.size}.log"
        common = ["--node-ip-address=127.0.0.2", "--object-store-memory=100000000", "--block"]
        command = [*COMMAND, "ray-start", *role, *common, "--disable-usage-stats", *arguments]
        process = self.stack.enter_context(running(log, *command, env=self.env))
        eventually(
            lambda: "Ray runtime started" in log.read_text() or process.poll() is not None, 90
        )
        assert process.poll() is None, log.read_text()
        return log.read_text()

    def ask(self, expression):
        """Evaluate an expression in a driver."""
        address = f"127.0.0.2:{self.port}"
        printed = output(
            sys.executable, "-c", DRIVER, address, expression, env=self.env, timeout=120
        )
        return json.loads(printed.splitlines()[-1])


@contextlib.contextmanager
def cluster(host):
    with contextlib.ExitStack() as stack:
        yield Cluster(host, stack)
