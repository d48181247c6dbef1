"""`nodetally.client`, against the real daemon and against other releases' stored answers."""

import json
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from nodetally.api import CannotTellError, Health, Partition, RefusedError, wire
from nodetally.client import Client
from nodetally.outputs.check import Status, check_node
from rig.daemon import eventually
from rig.programs import REPOSITORY

RELEASED_NODE = (REPOSITORY / "tests/fixtures/released-node.json").read_text()


@pytest.fixture
def answering():
    """Starts a server that gives one answer to everything."""

    def start(status, body):
        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        servers.append(server := HTTPServer(("127.0.0.1", 0), Handler))
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        return Client(f"http://127.0.0.1:{server.server_port}")

    servers = []
    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_each_method_gives_what_its_route_does(host, serve):
    whole, split = host.add_nvidia(2)
    split.split({0: "1g.10gb"})
    (token := host.folder / "token").write_text("secret")
    daemon = serve(token_file=token, client={"headers": {"Authorization": "Bearer secret"}})
    daemon.settled()
    with Client(daemon.url, token="secret\n") as node:
        assert node.resources().allocatable["GPU"] == 2
        assert node.node().find(whole.uuid).health is Health.HEALTHY
        assert node.devices()[-1].partition == Partition("mig", 1, 0, "MIG-1g.10gb")
        assert [json.loads(wire.dump(event)) for event in node.events(1)] == daemon.events()[-1:]
        assert [event.subject for event in node.events(device=split.uuid, since="1h")] == [split.id]
        assert node.fit(count="400m", memory="20Gi", type=["L4", "H100"]).devices == (whole.id,)
        assert not node.fit(3).fits
        with pytest.raises(RefusedError, match=r"count: .* is not a quantity"):
            node.fit("many")
    with Client(daemon.url) as anonymous:
        assert anonymous.is_alive()
        with pytest.raises(CannotTellError, match="401"):
            next(anonymous.watch())
    daemon.stop()
    with pytest.raises(CannotTellError, match="Connection refused"):
        Client(daemon.url).resources()


def test_a_watch_rides_out_a_restart_and_repeats_nothing(host, serve):
    first, second = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    with Client(daemon.url) as node, ThreadPoolExecutor(1) as pool:
        offered = (resources.allocatable["GPU"] for resources in node.watch())
        assert next(offered) == 2
        first.announce(79)
        assert next(offered) == 1

        following = pool.submit(next, offered)
        daemon.stop(signal.SIGKILL)
        daemon = serve(listen=f"127.0.0.1:{daemon.port}", deadline="20s")
        eventually(lambda: daemon.get("/v1/probes").json().get("watchers"))
        second.announce(79)
        assert following.result(30) == 0


def test_a_watcher_of_the_node_wakes_for_a_reason_and_not_for_a_reading(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    with Client(daemon.url) as client, ThreadPoolExecutor(1) as pool:
        nodes = client.watch_node()
        before, following = next(nodes), pool.submit(next, nodes)
        gpu.set(temperature=70)
        daemon.until(lambda view: view[gpu]["readings"]["temperature_celsius"] == 70)
        gpu.set(throttle=0x40)
        after = following.result(30)
    assert after.resources == before.resources
    assert after.devices[0].has_reason("thermal_slowdown")


@pytest.mark.parametrize(
    ("act", "verdict", "own_fault"),
    [
        (lambda host, gpu, cli: None, "fine", False),
        (lambda host, gpu, cli: gpu.fail(15), "faulty", True),
        (lambda host, gpu, cli: gpu.set(fabric_state=2), "faulty", False),
        (lambda host, gpu, cli: host.nvml.fail(18), "faulty", False),
        (lambda host, gpu, cli: cli("cordon", gpu.id), "held", False),
        (lambda host, gpu, cli: cli("pause"), "held", False),
        (lambda host, gpu, cli: gpu.fail(4), "unknown", False),
    ],
    ids=["sound", "lost", "fabric", "driver", "cordon", "pause", "denied"],
)
def test_for_a_daemon_that_sends_no_verdict_the_client_derives_the_same(
    host, serve, cli, answering, act, verdict, own_fault
):
    gpu, _ = host.add_nvidia(2)
    act(host, gpu, cli)
    sent = serve().settled().data

    def as_0_2_0(part):
        added = ("verdict", "why", "own_fault", "enforce")
        return {name: value for name, value in part.items() if name not in added}

    old = as_0_2_0(sent) | {"devices": list(map(as_0_2_0, sent["devices"])), "simulated": False}
    client = answering(200, json.dumps(old))

    assert (sent["verdict"], sent["devices"][0]["own_fault"]) == (verdict, own_fault)
    assert wire.as_data(client.node()) == sent
    assert list(map(wire.as_data, client.devices())) == sent["devices"]


def test_a_verdict_of_a_later_release_changes_nothing(answering):
    later = json.loads(RELEASED_NODE) | {"verdict": "resting", "why": "It is night"}

    node = answering(200, json.dumps(later)).node()

    assert (node.verdict.is_out, check_node(node)) == (False, (3, "UNKNOWN: It is night"))


def test_an_old_client_reads_a_later_release(answering):
    later = json.loads(RELEASED_NODE) | {"news": [1], "health": "resting"}
    later["devices"] = [later["devices"][0] | {"news": {}, "vendor": "acme", "health": "resting"}]
    later["devices"][0]["reasons"] = [dict(code="novel", message="", remedy="", since="now")]
    later["probes"] = [later["probes"][0] | {"state": "warming_up"}]
    node = answering(200, json.dumps(later)).node()
    assert (node.health, node.devices[0].health) == ("resting", "resting")
    assert (node.probes[0].state, node.devices[0].has_reason("novel")) == ("warming_up", True)
    assert check_node(node).status is Status.CANNOT_TELL


def test_the_client_reads_the_first_release(answering):
    node = answering(200, RELEASED_NODE).node()
    assert (node.health, node.reasons) == (Health.HEALTHY, ())
    assert {d.partition.kind for d in node.devices if d.partition} == {"mig", "xcp", "core"}


@pytest.mark.parametrize("status", [200, 404])
def test_another_program_is_not_taken_for_a_node(answering, status):
    with pytest.raises(CannotTellError, match="does not seem to be nodetally"):
        answering(status, "<html>").resources()


@pytest.mark.parametrize("url", ["gpu-17:24790", "ftp://gpu-17", "http://me:secret@gpu-17", ""])
def test_a_url_that_cannot_be_used_is_refused(url):
    with pytest.raises(RefusedError, match="URL") as raised:
        Client(url)
    assert "secret" not in str(raised.value)


def test_importing_it_loads_no_web_server():
    script = "import sys, nodetally.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"fastapi", "starlette", "uvicorn", "typer", "pynvml"}.isdisjoint(loaded)


def test_a_watch_gives_up_where_waiting_cannot_help(serve):
    daemon = serve()
    (closed := Client(daemon.url)).close()

    for client in (closed, Client(daemon.url.replace("http:", "https:"))):
        with pytest.raises(CannotTellError, match="no answer from"):
            next(client.watch())


def test_only_a_daemon_that_is_starting_is_said_to_be(answering):
    full = dict(type="about:blank", title="", status=503, detail="too many connections")
    with pytest.raises(CannotTellError, match="503: too many connections"):
        answering(503, json.dumps(full)).resources()
