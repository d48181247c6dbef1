"""Running the real daemon and commands against a fake host."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import httpx
from prometheus_client.parser import text_string_to_metric_families

from rig.forks import Forked

COMMAND = (sys.executable, "-m", "nodetally")
# max_age is long so that a busy test machine cannot make data stale by accident.
QUICK = {"interval": "100ms", "deadline": "1500ms", "max_age": "30s", "listen": "127.0.0.1:0"}


def eventually(condition, timeout=30):
    """Wait for a condition to give a true value, and return that."""
    give_up = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up, f"still {result!r} after {timeout}s"
        time.sleep(0.05)
    return result


def as_flags(settings):
    """`limits__GPU="400m"` is `--set limits.GPU=400m`."""
    return [f"--set={key.replace('__', '.')}={value}" for key, value in settings.items()]


def run(host, *arguments, env=(), command=COMMAND, **options):
    """Run a command to its end."""
    result = subprocess.run(
        [*command, *map(str, arguments)],
        env=host.environment(**dict(env)),
        capture_output=True,
        text=True,
        timeout=60,
        **options,
    )
    assert "Traceback" not in result.stderr, result.stderr
    return result


def codes(device):
    return [reason["code"] for reason in device["reasons"]]


def never_faulty(view):
    """For `meanwhile`. The node's verdict is the gravest of all."""
    return view.verdict != "faulty"


def exists(pid):
    """Whether a process runs. An orphan that only waits to be reaped does not."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def children(pid):
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):
            if int(stat.read_text().rpartition(") ")[2].split()[1]) == pid:
                found.append(int(stat.parent.name))
    return found


class View:
    """The map, the devices and the probes of one instant."""

    def __init__(self, data):
        self.data, self.resources, self.devices = data, data["resources"], data["devices"]
        self.capacity = self.resources["capacity"]
        self.allocatable = self.resources["allocatable"]
        self.labels = self.resources["labels"]
        self.probes = {probe["name"]: probe for probe in data["probes"]}

    def __repr__(self):
        devices = [(d["id"], d["health"], codes(d)) for d in self.devices]
        probes = [(p["name"], p["state"], p["message"]) for p in self.probes.values()]
        return f"{devices} {probes}"

    def __getitem__(self, card):
        (device,) = (d for d in self.devices if d["id"] == getattr(card, "id", card))
        return device

    def codes(self, card):
        return codes(self[card])

    def state(self, probe="nvidia"):
        return self.probes[probe]["state"]

    @property
    def verdict(self):
        return self.data["verdict"]

    @property
    def gpus(self):
        """Allocatable and capacity."""
        return self.allocatable.get("GPU"), self.capacity.get("GPU")

    @property
    def offered(self):
        return {device["id"] for device in self.devices if device["allocatable"]}


class Daemon:
    """`nodetally serve`, on a port of the kernel's choosing."""

    def __init__(self, host, env=(), command=None, cwd=None, client=(), before=None, **settings):
        """It is forked, unless the way in which it starts could matter."""
        self.host = host
        self.log_file = host.folder / f"daemon-{time.monotonic_ns()}.log"
        arguments, variables = ["serve", *as_flags(QUICK | settings)], host.environment(**dict(env))
        with self.log_file.open("w") as log:
            if command or cwd or before or env:
                self.process = subprocess.Popen(
                    [*(command or COMMAND), *arguments],
                    env=variables,
                    stdout=log,
                    stderr=log,
                    cwd=cwd,
                    preexec_fn=before,
                )
            else:
                self.process = Forked(arguments, variables, self.log_file)
        eventually(lambda: "listening on" in self.log or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"listening on ([^\s\"]+)", self.log)[1]
        self.port = int(self.url.rpartition(":")[2])
        # Building a TLS context takes longer than most tests do.
        options = {"verify": False, **dict(client)}
        self.http = httpx.Client(base_url=self.url, trust_env=False, timeout=30, **options)

    @property
    def log(self):
        return self.log_file.read_text()

    def get(self, path, **options):
        return self.http.get(path, **options)

    def view(self):
        def answer():
            response = self.get("/v1/node")
            return response.status_code == 200 and response.json()

        return View(eventually(answer))

    def until(self, condition, meanwhile=lambda view: True, timeout=30):
        """The first view that meets a condition. Every view on the way must meet `meanwhile`."""
        seen = []

        def met():
            seen[:] = [self.view()]
            assert meanwhile(seen[0]), seen[0]
            return condition(seen[0])

        try:
            eventually(met, timeout)
        except AssertionError as error:
            raise AssertionError(f"{error}\n{seen}\n{self.log}") from None
        return seen[0]

    def settled(self):
        """The view once every probe has given its first answer."""
        return self.until(lambda view: all(p["state"] != "starting" for p in view.probes.values()))

    def after_polls(self, count, probe="nvidia", meanwhile=lambda view: True):
        goal = self.view().probes[probe]["polls"] + count
        return self.until(lambda view: view.probes[probe]["polls"] > goal, meanwhile)

    def samples(self, path="/metrics"):
        families = text_string_to_metric_families(self.get(path).text)
        return [sample for family in families for sample in family.samples]

    def metric(self, name, **labels):
        found = [
            sample.value
            for sample in self.samples()
            if sample.name == f"nodetally_{name}" and labels.items() <= sample.labels.items()
        ]
        assert len(found) <= 1
        return found[0] if found else None

    def events(self, *, with_downtime=False):
        """Whether a restart counts as downtime depends on this machine's speed."""
        events = self.get("/v1/events").json()["events"]
        return [event for event in events if with_downtime or event["kind"] != "daemon"]

    def has_convicted(self):
        """Whether anything was ever found faulty. The history misses none, however short."""
        faults = (
            "unhealthy",
            "missing",
            "timed_out",
            "crashed",
            "stuck",
            "failed",
            "access_denied",
        )
        return any(event["state"] in faults for event in self.events())

    def signal_workers(self, number):
        """Returns their ids."""
        for pid in (pids := self.workers()):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, number)
        return pids

    def saved(self, condition):
        """Wait until the state on disk meets a condition."""
        file = self.host.state_dir / "state.json"
        eventually(lambda: file.exists() and condition(json.loads(file.read_text())))

    def workers(self):
        return children(self.process.pid)

    def stop(self, how=signal.SIGTERM):
        self.http.close()
        self.process.send_signal(how)
        try:
            return self.process.wait(20)
        finally:
            self.process.kill()


def withdrawn(daemon, view, gpus):
    """Check that a failed NVIDIA library has cost its GPUs all but their place in capacity."""
    assert view.gpus == (0, len(gpus))
    for gpu in gpus:
        assert view[gpu]["health"] == "unknown"
        assert set(view[gpu]["readings"].values()) == {None}
        assert daemon.metric("device_temperature_celsius", device=gpu.id) is None
    assert [daemon.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    assert daemon.metric("probe_up", probe="nvidia") == 0
