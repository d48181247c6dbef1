"""What `nodetally kubernetes` asks of a real API server, as a proxy before it sees."""

import itertools
import json

import pytest

from rig.daemon import eventually
from rig.proxy import Proxy

TAINT = "nodetally/unhealthy"


@pytest.fixture
def proxy(api):
    return Proxy(api)


def with_check(host, script):
    check = f"command = {json.dumps(['sh', '-c', f'cd {host.folder}; {script}'])}"
    (file := host.folder / "config.toml").write_text(f"[checks.disk]\n{check}\ninterval = '50ms'")
    return {"NODETALLY_CONFIG": str(file)}


def runs_on(host, count):
    def runs():
        return len((host.folder / "runs").read_text())

    goal = runs() + count
    eventually(lambda: runs() >= goal)


def test_a_check_whose_words_change_at_each_run_costs_no_request(api, host, serve, proxy):
    gpu, _ = host.add_nvidia(2)
    node = api.add_node("gpu-17")
    serve(env=with_check(host, "echo >>runs; echo $(wc -l <runs) errors; exit 2"))
    api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    eventually(lambda: node.events("AcceleratorFault") and proxy.made("GET", "watch="))
    runs_on(host, 20)
    before = len(proxy.requests)

    # Neither does what others write, such as a kubelet's heartbeat.
    node.patch({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}, "/status")
    runs_on(host, 40)
    assert (proxy.requests[before:], len(node.events("AcceleratorFault"))) == ([], 1)

    # A further fault is news, though the condition's status and reason stay.
    gpu.fail(15)
    eventually(lambda: gpu.id in node.comes_to("True")["message"])
    eventually(lambda: len(node.events("AcceleratorFault")) == 2)


def test_a_flapping_gpu_stays_out_until_it_has_worked_for_a_while(api, host, serve, proxy):
    flapping, other, _ = host.add_nvidia(3)
    node = api.add_node("gpu-17")
    daemon = serve()
    adapter = api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    node.comes_to("False")

    for turn in range(8):
        flapping.fail(15)
        node.comes_to("True")
        daemon.until(lambda view: view.verdict == "faulty")
        flapping.repair()
        daemon.until(lambda view: view.verdict == "fine")
        node.comes_to("False") if turn < 2 else adapter.says("keeps failing")

    assert (node.taints, node.offers()) == ([TAINT], "2k")
    assert len(node.events("AcceleratorFault")) == 3
    other.fail(15)
    eventually(lambda: other.id in node.comes_to("True")["message"])


def test_it_waits_as_long_as_it_is_told_to_and_keeps_its_connection(api, host, serve, proxy):
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    # Its words change all the time, and each change wakes the adapter.
    serve(env=with_check(host, "echo >>runs; echo $(wc -l <runs) errors; exit 1"))
    api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    eventually(lambda: node.events("AcceleratorsHealthy"))
    refused = []
    proxy.refuse = lambda request: refused.append(request) or (429, {"Retry-After": "2"})

    gpu.fail(15)
    eventually(lambda: len(refused) >= 3)
    proxy.refuse = lambda request: None

    waits = [second.at - first.at for first, second in itertools.pairwise(refused)]
    assert (min(waits) >= 2, len({request.port for request in refused})) == (True, 1)
    eventually(lambda: node.taints == [TAINT])


@pytest.mark.parametrize("status", [403, 500])
def test_an_event_that_is_refused_blocks_no_other(api, host, serve, proxy, status):
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    proxy.refuse = lambda request: "NodeTainted" in request.body and (status, {})
    serve()
    adapter = api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    node.comes_to("False")

    gpu.fail(15)
    eventually(lambda: node.events("AcceleratorFault"))
    gpu.repair()
    eventually(lambda: node.events("NodeUntainted"))

    assert "trying again" not in adapter.says("refuses the Event NodeTainted")
    assert node.events("NodeTainted") == []


def test_a_server_that_throttles_only_events_delays_no_taint(api, host, serve, proxy):
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    proxy.refuse = lambda request: (
        "involvedObject" in request.body and (429, {"Retry-After": "600"})
    )
    serve()
    api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    eventually(lambda: proxy.made("POST", "/events"))

    gpu.fail(15)

    eventually(lambda: node.taints == [TAINT])
    assert len(proxy.made("POST", "/events")) == 1


def test_writes_that_someone_keeps_undoing_slow_down_and_make_no_events(api, host, serve, proxy):
    gpu, _ = host.add_nvidia(2)
    node = api.add_node("gpu-17")
    serve().settled()
    api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    node.comes_to("False")
    gpu.fail(15)
    eventually(lambda: node.events("NodeTainted") and node.events("AcceleratorFault"))
    before = len(proxy.made("PATCH", "/status"))

    for _ in range(2):
        node.patch({"spec": {"taints": None}})
        node.patch({"status": {"conditions": None}}, "/status")
        eventually(lambda: node.taints == [TAINT])
        node.comes_to("True")

    first, second = proxy.made("PATCH", "/status")[before:]
    assert second.at - first.at >= 0.25
    assert (len(node.events("NodeTainted")), len(node.events("AcceleratorFault"))) == (1, 1)


@pytest.mark.parametrize("daemon_is_away", [False, True])
def test_a_node_that_is_made_anew_gets_all_back(api, host, serve, daemon_is_away):
    gpu, _ = host.add_nvidia(2)
    node = api.add_node("gpu-17")
    daemon = serve()
    adapter = api.adapter(host, "--taint")
    node.comes_to("False")
    gpu.fail(15)
    message, labels = node.comes_to("True")["message"], node.labels
    if daemon_is_away:
        daemon.stop()
        adapter.says("nothing is changed")

    api.http.delete(node.path)
    api.add_node("gpu-17")

    assert node.comes_to("True")["message"] == message
    assert (node.taints, node.labels, node.offers()) == ([TAINT], labels, "1k")


@pytest.mark.parametrize("trouble", ["forbidden", "deaf"])
def test_without_a_watch_it_still_writes_each_change(api, host, serve, proxy, trouble):
    """The chart of 0.2.0 gave no right to watch, and sites have copied its role."""
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    proxy.refuse = lambda request: trouble == "forbidden" and request.is_watch and (403, {})
    serve()
    adapter = api.adapter(host, "--taint", kubeconfig=proxy.kubeconfig)
    eventually(lambda: node.events("AcceleratorsHealthy"))
    proxy.is_deaf = True

    gpu.fail(15)
    eventually(lambda: node.taints == [TAINT])
    gpu.repair()
    eventually(lambda: node.taints == [])

    assert ("we may not watch" in adapter.log) == (trouble == "forbidden")
