"""What a mixed host serves, against stored copies. A release may add to them, and changes nothing.

`UPDATE_GOLDEN=1` rewrites the copies; read the difference before committing it.
"""

import json
import os
import re
from pathlib import Path

from rig import vendors

GOLDEN = Path(__file__).parents[1] / "fixtures/golden"
_VARYING_FIELDS = "library last_success_timestamp poll_seconds polls worker_starts workers marks"
_VARYING_SERIES = re.compile(
    r"^(nodetally_(?:probe_(?:last|poll|worker)|device_throttled_seconds)\S+) \S+$", re.MULTILINE
)


def mixed_host(host):
    busy, hot, lost, split = host.add_nvidia(4, field91=18, peer="00000000:0A:00.0")
    hot.set(throttle=0x40, temperature=91)
    lost.fail(15)
    split.split({0: "3g.40gb", 1: "1g.10gb"})
    host.add_metax()
    vendors.amd(host, 1, partitions=2)
    vendors.neuron(host, 1)
    for name in ("google", "intel-gaudi", "huawei"):
        vendors.FIXTURES[name].install(host, 1)
    host.add_function(host.new_address(), 0x1234, 1, 0x120000)
    return busy


def steady(value):
    """Without what differs from run to run."""
    if isinstance(value, dict):
        varying = [*_VARYING_FIELDS.split(), "since", "by", "note", "throttled_seconds"]
        return {k: steady(v) for k, v in value.items() if k not in varying}
    return list(map(steady, value)) if isinstance(value, list) else value


def without_additions(value, golden):
    """A JSON value, less the fields that the stored copy does not have."""
    if isinstance(value, dict) and isinstance(golden, dict):
        is_table = not golden.keys() & {"id", "name", "code", "devices", "memory_total_bytes"}
        kept = value if is_table else (key for key in value if key in golden)
        return {key: without_additions(value[key], golden.get(key)) for key in kept}
    if isinstance(value, list) and isinstance(golden, list) and len(value) == len(golden):
        return list(map(without_additions, value, golden))
    return value


def families(text):
    """Each metric family's lines, by its name."""
    return {block.split()[0]: block for block in text.split("# HELP ")[1:]}


def stored(name, current):
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / name).write_text(current)
    return (GOLDEN / name).read_text()


def test_the_node_and_the_scrapes_are_as_stored(host, serve, cli):
    busy = mixed_host(host)
    daemon = serve(limits__GPU="5500m", reserved__CPU="500m", labels__rack="r12", deadline="20s")
    daemon.settled()
    daemon.until(lambda view: "thermal_slowdown" in view.codes("0000:19:00.0"))
    assert cli("cordon", busy.id, "--reason", "fan noise").exit_code == 0
    busy.announce(13)

    node = steady(daemon.until(lambda view: view[busy]["event_counts"]).data)

    golden = json.loads(stored("node.json", json.dumps(node, indent=1) + "\n"))
    assert without_additions(node, golden) == golden
    for name, path in {"metrics.txt": "/metrics", "dcgm.txt": "/metrics/dcgm"}.items():
        text = _VARYING_SERIES.sub(r"\1 0", daemon.get(path).text)
        text = re.sub(r',version="[^"]*"', ',version=""', text)
        golden = families(stored(name, text))
        assert {family: families(text).get(family) for family in golden} == golden
