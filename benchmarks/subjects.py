"""Starting nodetally and its peers on one fake host, and measuring a running program."""

import contextlib
import http.client
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from rig.daemon import children
from rig.host import Host
from rig.programs import REPOSITORY, free_port, output, program, running

# nvitop-exporter connects a socket to a private address to learn its own, even with --hostname.
_NVITOP = """
import nvitop_exporter.cli as cli, nvitop_exporter.exporter as exporter
cli.get_ip_address = exporter.get_ip_address = lambda: "127.0.0.1"
cli.main()
"""
_GOOD = {
    "nodetally": b"\nnodetally_device_temperature_celsius{",
    "nvitop": b"\ngpu_temperature",
    "node": b"\nnode_cpu_seconds_total",
}
NODETALLY = str(Path(sys.executable).with_name("nodetally"))

NAMES = ("nodetally", "nvitop", "node")
# A figure's title, and its value for each program that has one.
Row = tuple[str, dict[str, float]]


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return 1000 * (time.perf_counter() - began)


def _command(name: str, port: int, interval: float) -> list[str]:
    if name == "nodetally":
        return [NODETALLY, "serve", f"--listen=127.0.0.1:{port}", f"--interval={interval}"]
    if name == "nvitop":
        flags = f"--bind-address 127.0.0.1 --port {port} --interval {interval} --hostname gpu-17"
        return [str(REPOSITORY / "build/peers/bin/python"), "-c", _NVITOP, *flags.split()]
    flags = f"--web.listen-address=127.0.0.1:{port} --no-collector.systemd"
    return [program("prometheus-node-exporter"), *flags.split()]


@dataclass
class Subject:
    """A running program. Every figure counts its child processes too."""

    process: subprocess.Popen[bytes]
    port: int
    env: dict[str, str]
    start_seconds: float = 0

    def get(self, path: str = "/metrics") -> bytes:
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        with contextlib.closing(connection):
            connection.request("GET", path)
            return connection.getresponse().read()

    def pids(self) -> list[int]:
        return [self.process.pid, *children(self.process.pid)]

    def cpu_seconds(self, pids: list[int] | None = None) -> float:
        # The id of another process's CPU clock, as clock_getcpuclockid(3) makes it.
        return sum(time.clock_gettime(~pid << 3 | 2) for pid in pids or self.pids())

    def resident_mib(self) -> float:
        texts = (Path(f"/proc/{pid}/status").read_text() for pid in self.pids())
        return (
            sum(int(size) for text in texts for size in re.findall(r"VmRSS:\s+(\d+)", text)) / 1024
        )

    def series(self) -> int:
        return sum(not line.startswith(b"#") for line in self.get().splitlines())

    def load(self, path: str, connections: int, seconds: int = 3) -> tuple[float, float, float]:
        """Requests a second; then in milliseconds, CPU a request and the 99th percentile."""
        before = self.cpu_seconds()
        flags = f"-t1 -c{connections} -d{seconds}s --latency --timeout=10s".split()
        report = output(program("wrk"), *flags, f"http://127.0.0.1:{self.port}{path}")
        spent = self.cpu_seconds() - before
        assert "Non-2xx" not in report, report
        (count,), (rate,) = (
            re.findall(r"(\d+) requests in", report),
            re.findall(r"/sec:\s+([\d.]+)\n", report),
        )
        ((slow, unit),) = re.findall(r"99%\s+([\d.]+)(\w+)", report)
        return (
            float(rate),
            1000 * spent / int(count),
            float(slow) * {"us": 0.001, "ms": 1, "s": 1000}[unit],
        )


@contextlib.contextmanager
def started(
    name: str, host: Host, interval: float = 5, state: Path | None = None
) -> Iterator[Subject]:
    """Run a program, from its first good scrape on."""
    port = free_port()
    state = state or host.folder / f"state-{port}"
    env = host.environment(NODETALLY_STATE_DIR=str(state))
    began = time.monotonic()
    with running(host.folder / f"{port}.log", *_command(name, port, interval), env=env) as process:
        subject = Subject(process, port, env)
        while True:
            assert process.poll() is None and time.monotonic() < began + 60, f"{name} did not start"
            with contextlib.suppress(OSError):
                if _GOOD[name] in subject.get():
                    break
            time.sleep(0.01)
        subject.start_seconds = time.monotonic() - began
        yield subject
