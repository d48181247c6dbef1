"""The kubelet's plugin, asked about claims that the real scheduler has allocated."""

import pytest

from rig.daemon import eventually, run
from rig.dra import DRIVER, Job, Kubelet, asking, having
from rig.host import GIB

# In the shape that `nvidia-ctk cdi generate` writes; not a capture.
VENDORS_FILE = """
cdiVersion: 0.5.0
kind: nvidia.com/gpu
devices:
  - name: {}
    containerEdits:
      deviceNodes: [{{path: /dev/nvidia0}}]
containerEdits:
  deviceNodes: [{{path: /dev/nvidiactl}}, {{path: /dev/nvidia-modeset}}]
"""


@pytest.fixture
def kubelet(host):
    return Kubelet(host)


def test_a_pod_gets_its_gpu_and_share_again_and_again_until_it_is_released(
    api, dra_node, host, serve, kubelet
):
    listed, bare = host.add_nvidia(2, memory=80 * GIB)
    host.write("etc/cdi/nvidia.yaml", VENDORS_FILE.format(listed.uuid))
    host.write("dev/nvidiactl")
    daemon = serve()
    adapter = api.adapter(host, "--dra", "--shards=10")
    assert kubelet.register() == {1: ["DRAPlugin"], 2: [DRIVER], 4: ["v1.DRAPlugin"]}
    dra_node.comes_to_offer(listed, bare)
    share = Job(api, "share", asking(4, having("uuid", listed.uuid)))
    whole = Job(api, "whole", asking(10, having("uuid", bare.uuid)))
    names, _ = share.placed(), whole.placed()

    first, second = kubelet.prepare(share, whole)

    assert [(d[1], d[2], d[3]) for d in first.devices] == [
        (["gpu"], ["gpu-17"], [n]) for n in names
    ]
    # An id of the vendor's could come to mean another card.
    assert [id.partition("/")[0] for id in first.cdi_ids] == [DRIVER]
    assert kubelet.container(first) == (
        {"/dev/nvidia0", "/dev/nvidiactl", "/dev/nvidia-modeset"},
        {"NODETALLY_GPU_SHARE": "0.4", "NODETALLY_GPU_MEMORY_BYTES": str(32 * GIB)},
    )
    files, variables = kubelet.container(second)
    assert files == {"/dev/nvidia1", "/dev/nvidiactl"}
    assert (variables["NODETALLY_GPU_SHARE"], variables["NVIDIA_VISIBLE_DEVICES"]) == (
        "1",
        bare.uuid,
    )
    twin = run(host, "kubernetes", "--dra", env={"KUBECONFIG": str(api.kubeconfig)})
    assert (twin.returncode, "another" in twin.stderr) == (2, True)
    assert kubelet.prepare(share) == first

    daemon.stop()
    adapter.kill()
    adapter.wait()
    adapter = api.adapter(host, "--dra", "--shards=10", "--node-name=gpu-17")
    assert kubelet.prepare(share) == first
    assert [kubelet.unprepare(share), kubelet.unprepare(share)] == ["", ""]
    assert [whole.uid in file.name for file in (host.root / "run/cdi").iterdir()] == [True]
    assert "cannot tell" in kubelet.prepare(share).error
    adapter.terminate()
    assert (adapter.wait(30), kubelet.sockets) == (0, [])


def test_a_gpu_that_failed_after_it_was_allocated_is_refused(api, dra_node, host, serve, kubelet):
    dying, hot = host.add_nvidia(2)
    daemon = serve()
    api.adapter(host, "--dra", "--shards=10")
    dra_node.comes_to_offer(dying, hot)
    running, late, fine = (
        Job(api, name, asking(4, having("uuid", gpu.uuid)))
        for name, gpu in (("running", dying), ("late", dying), ("fine", hot))
    )
    assert all(job.placed() for job in (running, late, fine))
    # Without the constraint, the scheduler takes what is left of both.
    split = Job(api, "split", asking(4, constraints=[]))
    split.placed()
    assert "matchAttribute" in kubelet.prepare(split).error
    given = kubelet.prepare(running)

    hot.set(throttle=0x40, temperature=91)
    dying.fail(15)
    view = daemon.until(lambda v: v[hot]["health"] == "degraded" and not v[dying]["allocatable"])
    again, refused, allowed = kubelet.prepare(running, late, fine)

    assert view[dying]["reasons"][0]["message"] in refused.error
    assert (again.error, refused.devices, allowed.error) == (refused.error, [], "")
    assert "/dev/nvidia0" in kubelet.container(given)[0]

    dying.repair()
    dra_node.comes_to_offer(dying, hot)
    daemon.stop()
    assert kubelet.prepare(late).error == ""
    fine.uid = "an-earlier-claim-of-this-name"
    assert "replaced" in kubelet.prepare(fine).error
    fine.uid = "../fine"
    assert "not the UID" in kubelet.unprepare(fine)


def test_a_held_gpu_is_not_offered_under_new_names_until_it_is_released(
    api, dra_node, host, serve, kubelet
):
    held, free = host.add_nvidia(2)
    serve()
    adapter = api.adapter(host, "--dra")
    dra_node.comes_to_offer(held, free)
    running, late = (Job(api, f"job-{g.key}", asking(1, having("id", g.id))) for g in (held, free))
    assert running.placed() and late.placed()
    given = kubelet.prepare(running)
    adapter.terminate()
    adapter.wait(30)

    api.adapter(host, "--dra", "--shards=2")
    dra_node.comes_to_offer(free)

    (event,) = eventually(lambda: dra_node.events("HeldByOlderClaim"))
    assert f"default/{running.name}" in event["message"]
    assert kubelet.prepare(running) == given
    assert "--shards has changed" in kubelet.prepare(late).error
    kubelet.unprepare(running)
    dra_node.comes_to_offer(held, free)

    shard = Job(api, "shard", asking(1, having("id", held.id)))
    shard.placed()
    dra_node.patch({"status": {"capacity": {"nvidia.com/gpu": "2"}}}, "/status")
    # This wakes the adapter, which would else look at the Node only every ten seconds.
    kubelet.register()
    dra_node.comes_to_offer()
    assert "already offered by the device plugin" in kubelet.prepare(shard).error


def test_a_gpu_waits_for_a_pod_that_was_deleted_by_force_and_for_a_cordon(
    api, dra_node, host, serve, kubelet
):
    (gpu,) = host.add_nvidia()
    serve()
    api.adapter(host, "--dra")
    dra_node.comes_to_offer(gpu)
    old = Job(api, "old", asking())
    names = old.placed()
    assert not kubelet.prepare(old).error
    api.kubectl("delete", "pod", "old", "--force")
    # As the claims' controller would.
    freed = '{"status": {"allocation": null, "reservedFor": null}}'
    api.kubectl(
        "patch", "resourceclaim", "old", "--subresource=status", "--type=merge", "-p", freed
    )
    new = Job(api, "new", asking())
    assert new.placed() == names

    assert "default/old has not let go" in kubelet.prepare(new).error
    kubelet.unprepare(old)
    assert not kubelet.prepare(new).error
    run(host, "cordon", gpu.id, "--reason=new fan")
    assert "new fan" in kubelet.prepare(new).error


def test_with_a_pod_running_it_starts_on_a_node_that_has_outgrown_the_slice(
    api, dra_node, host, serve, kubelet
):
    first, *others = gpus = host.add_nvidia(3)
    daemon = serve()
    adapter = api.adapter(host, "--dra", "--shards=10")
    dra_node.comes_to_offer(*gpus)
    job = Job(api, "job", asking(4, having("uuid", first.uuid)))
    assert job.placed() and not kubelet.prepare(job).error
    adapter.terminate()
    adapter.wait(30)
    for gpu in others:
        gpu.split(dict.fromkeys(range(7), "1g.10gb"))
    daemon.until(lambda view: view.gpus == (15, 15))

    api.adapter(host, "--dra", "--shards=10")

    eventually(lambda: dra_node.events("TooManyDevices"))
    assert kubelet.unprepare(job) == ""


def test_under_the_gpu_operator_a_pod_is_refused_until_there_is_a_cdi_device_for_it(
    api, dra_node, host, serve, kubelet
):
    (gpu,) = host.add_nvidia()
    serve()
    api.adapter(host, "--dra")
    dra_node.comes_to_offer(gpu)
    (job := Job(api, "job", asking())).placed()

    # The device files of a driver's container are not in the host's /dev.
    host.write("dev/null")
    assert "the host has no /dev/nvidia0" in kubelet.prepare(job).error

    host.write("dev/nvidiactl")
    for_its_own_pods = VENDORS_FILE.format("all").replace("nvidia.com/", "management.nvidia.com/")
    host.write("run/cdi/management.nvidia.com-gpu.yaml", for_its_own_pods)
    refusal = kubelet.prepare(job).error
    assert ("driver's libraries" in refusal, "nvidia-ctk cdi generate" in refusal) == (True, True)

    host.write("etc/cdi/nvidia.yaml", VENDORS_FILE.format(gpu.uuid))
    assert "/dev/nvidia0" in kubelet.container(kubelet.prepare(job))[0]
