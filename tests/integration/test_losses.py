"""`fleet --since`, against a real Prometheus that is given a past made of real daemons' scrapes."""

import json
import time

import pytest

from rig.daemon import eventually
from rig.programs import output, program, prometheus

WANTED = ("allocatable", "in_capacity", "reason", "idle", "info", "recent_faults", "cordoned")


def scrape(daemon, condition):
    daemon.until(condition)
    return [sample for sample in daemon.samples() if sample.name.endswith(WANTED)]


def backfill(folder, timeline):
    """`timeline` has the length of each stretch in hours, and its scrape or None for no answer."""
    now = int(time.time()) - 3600 * sum(hours for hours, _ in timeline)
    series = {}
    for hours, samples in timeline:
        rows = [(s.name, s.labels, s.value) for s in samples or ()]
        rows += [] if samples == [] else [("up", {}, bool(samples))]
        for name, labels, value in rows:
            labels = {**labels, "instance": "gpu-17:24790", "job": "gpus"}
            text = ",".join(f"{key}={json.dumps(word)}" for key, word in labels.items())
            times = range(int(now), int(now + 3600 * hours), 120)
            series.setdefault(f"{name}{{{text}}}", []).extend((value, at) for at in times)
        now += 3600 * hours
    lines = (f"{name} {v + 0} {at}\n" for name in sorted(series) for v, at in series[name])
    (folder / "past").write_text("".join(lines) + "# EOF\n")
    create = ("tsdb", "create-blocks-from", "openmetrics", "--max-block-duration=48h")
    output(program("promtool"), *create, folder / "past", folder / "tsdb")


def test_each_lost_hour_has_one_cause(host, serve, cli, tmp_path):
    flaky, split, busy, _ = host.add_nvidia(4)
    flaky.set(serial="1654922001234")
    split.split({0: "3g.40gb", 1: "3g.40gb"})
    busy.set(processes="77:1024")
    daemon = serve()
    well = scrape(daemon, lambda view: view.gpus == (5, 5))
    timeline = [(1, well)]

    # Two reasons and a cordon on one card, while Slurm has the node drained.
    flaky.set(field230=1).announce(95)
    cli("cordon", flaky.id)
    (drained := host.state_dir / "drained-in-slurm").touch()
    timeline += [(3, scrape(daemon, lambda v: len(v.codes(flaky)) == 3 and v.data["reasons"]))]
    drained.unlink()
    flaky.set(field230=0)
    cli("uncordon", flaky.id)
    timeline += [(1, scrape(daemon, lambda view: view.gpus == (5, 5) and not view.data["reasons"]))]
    # A fault that takes a reboot to end.
    flaky.announce(79)
    timeline += [(1, scrape(daemon, lambda view: view.gpus == (4, 5))), (1, None)]
    cli("clear")
    timeline += [(1, scrape(daemon, lambda view: view.gpus == (5, 5)))]
    cli("pause")
    timeline += [(1, scrape(daemon, lambda view: view.state() == "paused"))]
    cli("resume")
    daemon.until(lambda view: view.gpus == (5, 5))
    cli("cordon")
    timeline += [(2, scrape(daemon, lambda view: view.gpus == (0, 5)))]
    cli("uncordon")
    split.announce(48)
    broken = scrape(daemon, lambda view: view.gpus == (3, 5))
    # For an hour of this outage, Prometheus itself is down.
    timeline += [(1, broken), (1, []), (3, broken)]
    backfill(tmp_path, timeline)

    with prometheus(tmp_path) as server:
        eventually(lambda: server.query("up"))
        answer = json.loads(cli("fleet", "--prometheus", server.url, "--since=1w", "--json").stdout)
        text = cli("fleet", "--prometheus", server.url, "--since=7d").stdout
        last_hours = cli("fleet", "--prometheus", server.url, "--since=2h", "--json").stdout

    def hours(rows):
        return {row["cause"]: row["gpu_hours"] for row in rows}

    # A past that was filled in has no marks of staleness, so each series lingers for five minutes.
    about = {"abs": 0.2}
    assert hours(answer["lost"]) == pytest.approx({"xid_48": 4, "xid_95": 3, "xid_79": 1}, **about)
    assert hours(answer["stranded"]) == pytest.approx({"drained": 6, "cordoned": 6}, abs=0.4)
    assert answer["lost_gpu_hours"] == pytest.approx(20, abs=0.9)
    assert answer["unscraped_node_hours"] == pytest.approx(1, **about)
    times = answer["time_to_repair"]
    assert (times["repaired"], times["still_out"]) == (2, 1)
    lengths = [times["median_seconds"] / 3600, times["longest_seconds"] / 3600]
    assert lengths == pytest.approx([2.5, 3], **about)
    offender = {"node": "gpu-17", "device": flaky.id, "serial": "1654922001234", "faults": 2}
    assert answer["repeat_offenders"] == [offender]
    assert all(word in text for word in ("xid_95", "drained", "1654922001234", "Not counted: 1."))
    assert json.loads(last_hours)["lost"] == [{"cause": "xid_48", "gpu_hours": 2, "devices": 1}]
