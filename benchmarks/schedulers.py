"""How soon the real schedulers hear of a fault, and what a hook costs a job."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from statistics import median

from rig.daemon import Daemon, eventually, run
from rig.host import Host
from rig.kubernetes import Node, control_plane
from rig.programs import REPOSITORY
from rig.ray import cluster
from subjects import NODETALLY, Row, timed

RELEASED = REPOSITORY / "build/released/bin/nodetally"


@contextlib.contextmanager
def _daemon(host: Host) -> Iterator[Daemon]:
    daemon = Daemon(host, interval="5s", deadline="5s")
    try:
        daemon.settled()
        yield daemon
    finally:
        daemon.stop()


def _until_unhealthy(node: Node) -> None:
    give_up = time.monotonic() + 30
    while node.conditions["AcceleratorUnhealthy"]["status"] != "True":
        assert time.monotonic() < give_up


def kubernetes(host: Host) -> Iterator[Row]:
    (folder := host.folder / "cluster").mkdir()
    with control_plane(folder) as api, api.emptied_afterwards(), _daemon(host):
        node, delays = api.add_node("gpu-17"), []
        api.adapter(host)
        for gpu in host.nvml.listed[:5]:
            node.comes_to("False")
            time.sleep(1)
            gpu.announce(79)
            delays.append(timed(lambda: _until_unhealthy(node)))
            run(host, "clear")
    yield "Fatal Xid to a Kubernetes condition, ms", {"nodetally": median(delays)}


def ray(host: Host) -> Iterator[Row]:
    """Tasks that end at once are sent without a break, and each notes its start and its GPU."""
    with _daemon(host), cluster(host) as started:
        started.follow()
        started.has_gpus(8)
        # With the other seven held, every task gets the same GPU.
        held = started.run(8)
        gpu = host.nvml.listed[int(held[0].device)]
        held[0].finish()
        started.keep_busy(0.01)
        eventually(lambda: len(started.starts()) > 20, 90)
        failed_at = time.time()
        gpu.announce(79)
        time.sleep(6)
        last = max(at for at, _ in started.starts())
        for task in held[1:]:
            task.finish()
    yield "Fatal Xid to Ray's last task on that GPU, ms", {"nodetally": 1000 * (last - failed_at)}


def prolog(host: Host) -> Iterator[Row]:
    for gpu in host.nvml.listed:
        gpu.set(processes=None, used=0, load=0)
    times = defaultdict(list)
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_GPUS": "0,1", "SLURMD_NODENAME": "gpu-17"}
    with _daemon(host):
        for _ in range(15):
            for title, program, words in (
                ("`slurm prolog` on clean GPUs", NODETALLY, ("slurm", "prolog")),
                ("`check` of version 0.1.0", RELEASED, ("check",)),
            ):
                began = time.perf_counter()
                result = run(host, *words, env=job, command=[program])
                times[title].append(1000 * (time.perf_counter() - began))
                assert (result.returncode, result.stderr) == (0, ""), result
    for title, samples in times.items():
        yield f"{title}, ms", {"nodetally": median(samples)}
