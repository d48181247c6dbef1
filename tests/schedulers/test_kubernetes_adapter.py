"""`nodetally kubernetes`, against a real API server and scheduler."""

import json

from rig.daemon import eventually, run

THEIR_TAINT = {"key": "example.com/theirs", "effect": "PreferNoSchedule"}
OUR_TAINT = "nodetally/unhealthy"


def test_a_fault_is_a_condition_and_an_event_until_it_is_repaired(api, host, serve, cli):
    dead, hot = host.add_nvidia(2)
    node = api.add_node("gpu-17")
    theirs = {"nvidia.com/gpu.count": "2", "ray.io/accelerator-type": "theirs"}
    status = {
        "conditions": [{"type": "Ready", "status": "True"}],
        "capacity": {"nvidia.com/gpu": "2"},
    }
    node.patch({"metadata": {"labels": theirs}, "status": status}, "/status")
    daemon = serve()
    adapter = api.adapter(host)
    node.comes_to("False")
    assert (node.offers(), node.labels["nodetally/H100.allocatable"]) == ("2k", "2")

    # Neither new readings nor a GPU that is only degraded are worth a write.
    version = node.read()["metadata"]["resourceVersion"]
    hot.set(throttle=0x40, temperature=91)
    daemon.until(lambda view: view[hot]["health"] == "degraded")
    daemon.after_polls(10)
    assert node.read()["metadata"]["resourceVersion"] == version

    dead.announce(79)
    assert dead.id in node.comes_to("True")["message"]
    (event,) = eventually(lambda: node.events("AcceleratorFault"))
    assert (event["type"], dead.id in event["message"]) == ("Warning", True)
    assert (node.offers(), node.labels["nodetally/H100.allocatable"]) == ("1k", "1")
    assert node.taints == []
    assert "xid_79" in api.kubectl("describe", "node", "gpu-17").partition("Events:")[2]

    cli("clear")
    node.comes_to("False")
    eventually(lambda: len(node.events("AcceleratorsHealthy")) == 2)
    assert (node.offers(), "AcceleratorFault" in adapter.log) == ("2k", True)
    assert theirs.items() <= node.labels.items()
    assert node.conditions["Ready"]["status"] == "True"
    assert node.read()["status"]["capacity"]["nvidia.com/gpu"] == "2"


def test_with_the_taint_a_new_pod_goes_to_the_other_node(api, host, serve):
    (gpu,) = host.add_nvidia()
    node, other = api.add_node("gpu-17"), api.add_node("other")
    node.patch({"spec": {"taints": [THEIR_TAINT]}})
    # The scheduler would rather not use the other node.
    other.patch({"spec": {"taints": [THEIR_TAINT, THEIR_TAINT | {"key": "example.com/more"}]}})
    serve()
    api.adapter(host, "--taint")
    node.comes_to("False")
    assert api.place("before") == "gpu-17"

    gpu.fail(15)
    node.comes_to("True")
    assert node.taints == [THEIR_TAINT["key"], OUR_TAINT]
    assert api.place("during") == "other"

    gpu.repair()
    node.comes_to("False")
    assert node.taints == [THEIR_TAINT["key"]]
    assert api.place("after") == "gpu-17"


def test_nothing_changes_while_the_daemon_is_away_and_a_failed_driver_is_a_fault(api, host, serve):
    host.add_nvidia(2)
    node = api.add_node("gpu-17")
    daemon = serve()
    adapter = api.adapter(host, "--taint")
    node.comes_to("False")
    version = node.read()["metadata"]["resourceVersion"]

    daemon.stop()
    adapter.says("nothing is changed")
    daemon = serve(listen=f"127.0.0.1:{daemon.port}")
    adapter.says("the daemon answers")
    daemon.after_polls(5)
    adapter.terminate()
    assert (adapter.wait(30), node.read()["metadata"]["resourceVersion"]) == (0, version)

    daemon.stop()
    host.nvml.fail(18)
    serve()
    api.adapter(host, "--taint")
    assert "version_mismatch" in node.comes_to("True")["message"]
    assert (node.offers(), node.taints) == ("0", [OUR_TAINT])


def test_the_drivers_pod_can_be_scheduled_at_boot_and_in_an_upgrade(api, host, serve):
    gpu, _ = host.add_nvidia(2)
    host.nvml.uninstall()
    node = api.add_node("gpu-17")
    # A long probation would show a taint that came with the driver's return.
    serve(recovery_polls=20)
    api.adapter(host, "--taint")

    for turn in ("boot", "upgrade"):
        assert "no_library" in node.comes_to("True")["message"]
        assert (node.offers(), api.place(f"driver-at-{turn}")) == ("0", "gpu-17")
        host.nvml.install()
        node.comes_to("False")
        host.nvml.uninstall()
    node.comes_to("True")
    assert node.events("NodeTainted") == []

    host.nvml.install()
    node.comes_to("False")
    gpu.set(remap_failed=1)
    eventually(lambda: node.taints == [OUR_TAINT])
    host.nvml.uninstall()
    (event,) = eventually(lambda: node.events("NodeUntainted"))
    assert ("the driver is absent" in event["message"], node.taints) == (True, [])


def test_the_taints_key_can_be_changed_and_leaves_no_taint_behind(api, host, serve):
    host.add_nvidia()[0].fail(15)
    node = api.add_node("gpu-17")
    node.patch({"spec": {"taints": [THEIR_TAINT]}})
    serve()
    key = "status-taint.cluster-autoscaler.kubernetes.io/nodetally"

    for flags, ours in (
        (["--taint"], [OUR_TAINT]),
        (["--taint", f"--taint-key={key}"], [key]),
        ([], []),
    ):
        adapter = api.adapter(host, *flags)
        eventually(lambda ours=ours: node.taints == [THEIR_TAINT["key"], *ours])
        adapter.terminate()
        adapter.wait()


def test_it_takes_back_its_own_and_outlasts_the_api_server(api, host, serve):
    h100, l4 = (host.add_nvidia(name=name)[0] for name in ("NVIDIA H100", "NVIDIA L4"))
    daemon = serve(resources__licence="2")
    adapter = api.adapter(host)
    adapter.says("not found")
    node = api.add_node("gpu-17")
    node.comes_to("False")
    assert (node.labels["nodetally/L4.count"], node.offers("nodetally/licence")) == ("1", "2")

    api.server.kill()
    api.server.wait()
    try:
        daemon.stop()
        serve(exclude=l4.id)
        h100.fail(15)
        adapter.says("trying again", times=2)
    finally:
        api.start_server()

    node.comes_to("True")
    assert ("nodetally/L4.count" in node.labels, node.offers("nodetally/licence")) == (False, None)


def test_a_suspect_changes_nothing_until_it_is_convicted(api, host, serve):
    gpu, _ = host.add_nvidia(2)
    node = api.add_node("gpu-17")
    daemon = serve(grace="1h")
    api.adapter(host, "--taint")
    node.comes_to("False")
    version = node.read()["metadata"]["resourceVersion"]

    gpu.fail("hang")
    daemon.until(lambda view: view.verdict == "unknown")
    daemon.after_polls(10)
    assert node.read()["metadata"]["resourceVersion"] == version

    daemon.stop()
    serve(listen=f"127.0.0.1:{daemon.port}")
    assert "timed_out" in node.comes_to("True")["message"]
    assert (node.offers(), node.taints) == ("1k", [OUR_TAINT])


def test_unenforced_it_only_reports_and_still_lifts_an_earlier_taint(api, host, serve):
    gpu, _ = host.add_nvidia(2)
    gpu.fail(15)
    node = api.add_node("gpu-17")
    daemon = serve()
    adapter = api.adapter(host, "--taint")
    node.comes_to("True")
    daemon.stop()
    serve(listen=f"127.0.0.1:{daemon.port}", enforce=False)

    adapter.says("this would taint the node")
    eventually(lambda: node.offers() == "2k")
    assert node.taints == [OUR_TAINT]
    gpu.repair()
    node.comes_to("False")
    assert (node.offers(), node.taints) == ("2k", [])
    gpu.fail(15)
    node.comes_to("True")
    assert (node.offers(), node.taints) == ("2k", [])


def test_a_dry_run_prints_and_writes_nothing(api, host, serve):
    host.add_nvidia()[0].fail(15)
    node = api.add_node("gpu-17")
    before = node.read()
    serve().settled()

    def dry_run(*flags, kubeconfig=api.kubeconfig):
        return run(host, "kubernetes", "--dry-run", *flags, env={"KUBECONFIG": str(kubeconfig)})

    actions = [json.loads(line)["action"] for line in dry_run("--taint").stdout.splitlines()]
    assert actions == ["patch node", "patch status", "create event", "create event"]
    assert (node.read(), node.events("AcceleratorFault")) == (before, [])
    assert dry_run("--node-name=absent").returncode == 3
    done = dry_run(kubeconfig=host.folder / "absent")
    assert (done.returncode, "absent cannot be used" in done.stderr) == (2, True)
