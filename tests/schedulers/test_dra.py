"""The slice of `nodetally kubernetes --dra`, against a real API server and scheduler."""

import json
from collections import Counter

from rig.daemon import eventually, run
from rig.dra import DRIVER, Job, asking, having
from rig.host import GIB
from rig.kubernetes import SLICES


def at_least(memory):
    return f'device.capacity["{DRIVER}"].memory.compareTo(quantity("{memory}")) >= 0'


def test_no_new_claim_gets_a_dead_gpu_until_it_is_repaired(api, dra_node, host, serve, cli):
    busy, dead, spare = host.add_nvidia(3)
    serve()
    api.adapter(host, "--dra")
    dra_node.comes_to_offer(busy, dead, spare)
    names = dra_node.devices
    running = Job(api, "running", asking(1, having("uuid", busy.uuid)))
    running.placed()
    assert (dra_node.offers(), dra_node.labels["nodetally/H100.allocatable"]) == ("0", "3")

    busy.fail(15)
    dead.fail(15)
    dra_node.comes_to_offer(spare)
    assert [names[name] for name in Job(api, "first", asking()).placed()] == [spare.uuid]
    waiting = Job(api, "second", asking())
    assert waiting.is_pending()
    assert "deletionTimestamp" not in running.pod["metadata"]

    busy.repair()
    dead.repair()
    assert [names[name] for name in waiting.placed()] == [dead.uuid]
    dra_node.comes_to_offer(busy, dead, spare)
    assert dra_node.devices == names

    cli("cordon", spare.id)
    dra_node.comes_to_offer(busy, dead)


def test_unenforced_the_slice_keeps_every_gpu(api, dra_node, host, serve):
    worn, lost = host.add_nvidia(2)
    worn.set(remap_failed=1)
    serve().settled()
    adapter = api.adapter(host, "--dra", "--set=enforce=false")
    dra_node.comes_to_offer(worn, lost)

    lost.fail(15)

    eventually(lambda: lost.id in dra_node.comes_to("True")["message"])
    assert len(Job(api, "both", asking(2, constraints=[])).placed()) == 2
    assert "this would offer less" in adapter.log


def test_five_pods_of_400m_on_two_gpus_are_four_placed_and_one_pending(
    api, dra_node, dra_chart, host, serve
):
    first, second = host.add_nvidia(2)
    serve()
    api.adapter(host, "--dra", "--shards=10")
    dra_node.comes_to_offer(first, second)
    share = dra_chart["nodetally-gpu-share-10"]["spec"]["spec"]["devices"]

    shards = [Job(api, f"model-{number}", share).placed() for number in range(4)]

    uuids = dra_node.devices
    assert [len(own) for own in shards] == [4] * 4
    assert Counter(tuple({uuids[name] for name in own}) for own in shards) == {
        (first.uuid,): 2,
        (second.uuid,): 2,
    }
    # Four shards are left, but two on each GPU.
    assert Job(api, "model-4", share).is_pending()


def test_the_charts_claims_for_a_whole_gpu_pass_over_those_that_are_partly_used(
    api, dra_node, dra_chart, host, serve
):
    (small,), (used, large) = host.add_nvidia(memory=40 * GIB), host.add_nvidia(2)
    serve()
    api.adapter(host, "--dra", "--shards=10")
    dra_node.comes_to_offer(small, used, large)
    Job(api, "tenth", asking(1, having("uuid", used.uuid), having("shard", 9))).placed()
    uuids = dra_node.devices

    for name, gpu in (("large-h100", large), ("whole-gpu", small)):
        job = Job(api, name, dra_chart[f"nodetally-{name}-10"]["spec"]["spec"]["devices"])
        assert [uuids[shard] for shard in job.placed()] == [gpu.uuid] * 10
    assert Job(api, "common", dra_chart["nodetally-common-gpu-10"]["spec"]["devices"]).is_pending()


def test_a_claim_selects_by_type_and_memory_among_two_vendors(api, dra_node, host, serve):
    (l4,), (h100, split) = host.add_nvidia(name="NVIDIA L4", memory=24 * GIB), host.add_nvidia(2)
    (small,), (c500,) = host.add_metax(memory=32 * GIB), host.add_metax()
    (instance,) = split.split({0: "1g.10gb"})
    serve()
    api.adapter(host, "--dra")
    dra_node.comes_to_offer(l4, h100, instance, small, c500)
    uuids = dra_node.devices

    def given(name, *selectors):
        return [uuids[device] for device in Job(api, name, asking(1, *selectors)).placed()]

    assert Job(api, "none", asking(1, having("type", "L4"), at_least("40Gi"))).is_pending()
    assert given("c500", having("type", "MXC500"), at_least("40Gi")) == [c500.uuid]
    assert given("h100", having("vendor", "nvidia"), at_least("40Gi")) == [h100.uuid]
    assert given("mig", having("type", "H100-MIG-1g.10gb")) == [instance.uuid]


def test_the_slice_stays_while_nothing_is_known_and_returns_when_it_is_deleted(
    api, dra_node, host, serve
):
    gpus = host.add_nvidia(2, memory=80 * GIB)
    daemon = serve()
    adapter = api.adapter(host, "--dra")
    dra_node.comes_to_offer(*gpus)
    before = dra_node.slice

    gpus[0].set(throttle=0x40, temperature=91)
    daemon.until(lambda view: view[gpus[0]]["health"] == "degraded")
    daemon.stop()
    adapter.terminate()
    assert adapter.wait(30) == 0
    dra_node.patch({"status": {"allocatable": {"nodetally/gpu-milli": "2k"}}}, "/status")
    api.create(SLICES, "theirs", spec=before["spec"] | {"driver": "gpu.nvidia.com", "devices": []})
    adapter = api.adapter(host, "--dra", "--node-name=gpu-17")
    adapter.says("the ResourceSlice has 2 devices")
    assert (dra_node.offers(), dra_node.slice) == ("0", before)

    # As a kubelet does when it starts. It is well within the ten seconds between two looks.
    api.http.delete(SLICES, params={"fieldSelector": "spec.nodeName=gpu-17"})
    dra_node.comes_to_offer(*gpus, timeout=7)
    assert dra_node.slice["spec"]["devices"] == before["spec"]["devices"]


def test_gpus_that_another_offers_are_refused_in_an_event(api, dra_node, host, serve):
    (h100,), (theirs, ours) = host.add_nvidia(), host.add_metax(2)

    def offer(driver, **attributes):
        device = {"name": "d", "attributes": {k: {"string": v} for k, v in attributes.items()}}
        pool = {"name": "gpu-17", "generation": 1, "resourceSliceCount": 1}
        spec = {"driver": driver, "nodeName": "gpu-17", "pool": pool, "devices": [device]}
        api.create(SLICES, driver, spec=spec)

    def refusals():
        return sorted(event["message"] for event in dra_node.events("OfferedElsewhere"))

    harmless = {"nvidia.com/gpu": "0", "nvidia.com/hostdev": "4"}
    dra_node.patch({"status": {"capacity": harmless}}, "/status")
    offer("compute-domain.nvidia.com", type="channel")
    serve()
    adapter = api.adapter(host, "--dra")
    dra_node.comes_to_offer(h100, theirs, ours)

    dra_node.patch({"status": {"capacity": {"nvidia.com/gpu": "1"}}}, "/status")
    offer("gpu.example.com", uuid=theirs.uuid.upper())
    dra_node.comes_to_offer(ours)

    eventually(lambda: len(refusals()) == 2)
    assert refusals() == [
        f"Not offering {h100.id}: already offered by the device plugin of nvidia.com/gpu",
        f"Not offering {theirs.id}: already offered by the DRA driver gpu.example.com",
    ]

    # After a reboot the kubelet shows 0 until the device plugin is back.
    adapter.kill()
    adapter.wait()
    dra_node.patch({"status": {"capacity": {"nvidia.com/gpu": "0"}}}, "/status")
    api.adapter(host, "--dra")
    eventually(lambda: sum(h100.id in message for message in refusals()) == 2)
    dra_node.comes_to_offer(ours)


def test_a_limit_is_shards_and_too_many_are_refused_before_any_write(api, dra_node, host, serve):
    host.add_nvidia(8)
    before, env = dra_node.read(), {"KUBECONFIG": str(api.kubeconfig)}
    daemon = serve()
    daemon.settled()

    refused = run(host, "kubernetes", "--dra", "--shards=17", env=env)
    assert (refused.returncode, "at most --shards 16 fits" in refused.stderr) == (2, True)
    assert (dra_node.read(), dra_node.slice) == (before, None)
    adapter = api.adapter(host, "--dra", "--shards=16")
    eventually(lambda: len(dra_node.devices) == 128)
    adapter.terminate()

    daemon.stop()
    serve(limits__GPU="400m").settled()
    lines = run(host, "kubernetes", "--dra", "--shards=10", "--dry-run", env=env).stdout
    (write,) = (line for line in map(json.loads, lines.splitlines()) if "slice" in line["action"])
    assert (len(write["body"]["spec"]["devices"]), len(dra_node.devices)) == (4, 128)
