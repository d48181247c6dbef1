"""What ten times as much costs."""

import json
import time
from collections.abc import Callable, Iterator

from nodetally.facts.marks import Mark
from nodetally.facts.stored import MAX_EVENTS
from nodetally.state import marks
from rig.daemon import eventually
from rig.host import Host
from subjects import Row, started

_SECONDS = 8


def _devices(host: Host, factor: int) -> None:
    for gpu in host.add_nvidia(6 * factor):
        gpu.split(dict.fromkeys(range(7), "1g.10gb"))


def _cordons(host: Host, factor: int) -> None:
    for gpu in host.add_nvidia(8):
        for owner in map(str, range(factor)):
            cordon = Mark("cordon", gpu.id + owner, gpu.id, gpu.uuid, owner=owner)
            marks.write(host.state_dir, cordon)


def _events(host: Host, factor: int) -> None:
    host.add_nvidia(8)
    event = {"time": "", "kind": "probe", "subject": "nvidia", "state": "ok", "message": "x" * 200}
    host.state_dir.mkdir()
    history = {"format": 1, "events": [event] * 100 * factor}
    (host.state_dir / "events.json").write_text(json.dumps(history))


def _running_cost(host: Host, factor: int, fill: Callable[[Host, int], None]) -> float:
    fill(host, factor)
    with started("nodetally", host, 1, state=host.state_dir) as subject:
        time.sleep(2)
        before = subject.cpu_seconds()
        for _ in range(_SECONDS):
            subject.get()
            subject.get("/v1/events")
            time.sleep(1)
        return subject.cpu_seconds() - before


def _log_cost(host: Host, factor: int) -> float:
    (gpu,) = host.add_nvidia()
    host.log("usb 1-1: new device")
    with started("nodetally", host) as subject:
        before = subject.cpu_seconds()
        host.log(*[f"NVRM: Xid (PCI:{gpu.id[:-2]}): 13, pid=7", "usb 1-1: reset"] * 25_000 * factor)
        host.log(f"NVRM: Xid (PCI:{gpu.id[:-2]}): 79, GPU has fallen off the bus.")
        eventually(lambda: json.loads(subject.get("/v1/resources"))["allocatable"]["GPU"] == 0, 180)
        return subject.cpu_seconds() - before


def full_history(host: Host) -> Iterator[Row]:
    """Application Xids are told once in ten intervals, so a short interval fills the history."""
    with started("nodetally", host, 0.002) as subject:
        time.sleep(2)
        empty = subject.resident_mib()
        while len(json.loads(subject.get("/v1/events"))["events"]) < MAX_EVENTS:
            for gpu in host.nvml.listed:
                gpu.announce(13)
            time.sleep(0.1)
        yield "Memory that a full history adds, MiB", {"nodetally": subject.resident_mib() - empty}


def scale(host: Host) -> Iterator[Row]:
    for number, (what, fill) in enumerate(
        {
            "480 devices against 48": _devices,
            "80 cordons against 8": _cordons,
            "1,000 events against 100": _events,
            "500,000 log lines against 50,000": None,
        }.items()
    ):
        hosts = {factor: Host(host.folder / f"{number}-{factor}") for factor in (1, 10)}
        few, many = (
            _running_cost(own, factor, fill) if fill else _log_cost(own, factor)
            for factor, own in hosts.items()
        )
        yield f"CPU for {what}, times", {"nodetally": many / few}
