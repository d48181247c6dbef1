"""Naming the pod on each GPU, by asking a stand-in for the kubelet."""

import socket

from rig.daemon import eventually
from rig.kubelet import pod, pod_resources, pod_with_claim
from rig.wire import address_of


def named(view, device):
    return [(p["namespace"], p["name"], p["container"]) for p in view[device]["pods"]]


def test_a_pod_is_named_though_its_processes_cannot_be_seen(host, serve, cli):
    used, spare = host.add_nvidia(2, load=50)
    with pod_resources(host, pods := [pod("ml", "train-0", main=[used.uuid], logs=[])]):
        daemon = serve(processes=True)
        view = daemon.until(lambda view: view.offered and view[used]["pods"])
        assert (named(view, used), named(view, spare)) == ([("ml", "train-0", "main")], [])
        loads = [s.labels for s in daemon.samples("/metrics/dcgm") if s.name.endswith("GPU_UTIL")]
        assert [(s.get("pod"), s.get("container")) for s in loads] == [
            ("train-0", "main"),
            ("", ""),
        ]
        eventually(lambda: daemon.metric("workload_busy_seconds_total", pod="train-0"))
        assert daemon.metric("workload_processes", pod="train-0") is None
        assert "pod ml/train-0" in cli("show").stdout

        used.fail(15)
        daemon.until(lambda view: view.verdict == "faulty")
        assert "On it: pod ml/train-0" in " ".join(cli("events").stdout.split())

        pods.clear()
        assert daemon.until(lambda view: not view[used]["pods"]).data["warnings"] == []


def test_each_plugins_ids_are_understood(host, serve):
    sliced, on_gke, claimed, split = host.add_nvidia(4)
    first, second = split.split({0: "1g.10gb", 1: "1g.10gb"})
    access = ("gi2/access 21", "gi2/ci0/access 22")
    host.write("proc/driver/nvidia-caps/mig-minors", "\n".join(f"gpu3/{line}" for line in access))
    pods = [
        pod("a", "slice-1", main=[f"{sliced.uuid}::1", f"{sliced.uuid}::2"]),
        pod("a", "slice-0", main=[f"{sliced.uuid}::0"]),
        pod("a", "gke", main=["nvidia1/vgpu3"]),
        pod_with_claim("a", "dra", f"{claimed.uuid.lower()}-3of10"),
        pod("a", "mig", main=[first.uuid]),
        pod("a", "gke-mig", main=["nvidia3/gi2"]),
        pod("a", "network", main=["0000:99:00.1", "nvidia10"]),
    ]
    with pod_resources(host, pods):
        view = serve(processes=True).until(lambda view: view.offered and view[sliced]["pods"])

    assert {d["uuid"]: [p["name"] for p in d["pods"]] for d in view.devices} == {
        sliced.uuid: ["slice-0", "slice-1"],
        on_gke.uuid: ["gke"],
        claimed.uuid: ["dra"],
        split.uuid: [],
        first.uuid: ["mig"],
        second.uuid: ["gke-mig"],
    }


def test_a_pod_whose_process_is_seen_counts_once(host, serve):
    uid = "0f3a6b1c-1111-2222-3333-444455556666"
    (gpu,) = host.add_nvidia(processes="4242:1000")
    host.add_process(4242, f"0::/kubepods/pod{uid}/x")
    host.write(f"var/log/pods/ml_train-0_{uid}/main/0.log")
    with pod_resources(host, [pod("ml", "train-0", main=[gpu.uuid])]):
        daemon = serve(processes=True)
        daemon.until(lambda view: view.offered and view[gpu]["pods"] and view[gpu]["processes"])

        assert [usage["workload"]["id"] for usage in daemon.view()[gpu]["usage"]] == [uid]
        assert sum(s.name.endswith("GPU_UTIL") for s in daemon.samples("/metrics/dcgm")) == 1


def test_the_kubelet_is_asked_only_with_processes(host, serve):
    (gpu,) = host.add_nvidia()
    with pod_resources(host, [pod("ml", "secret", main=[gpu.uuid])]):
        view = serve().after_polls(3)

    assert (view[gpu]["pods"], "kubelet" in view.data["sources"]) == ([], False)


def test_no_kubelet_is_no_trouble_and_a_dead_one_is_a_warning(host, serve):
    host.add_nvidia()
    daemon = serve(processes=True)
    assert daemon.after_polls(3).data["warnings"] == []

    (folder := host.root / "var/lib/kubelet/pod-resources").mkdir(parents=True)
    with socket.socket(socket.AF_UNIX) as left, address_of(folder / "kubelet.sock") as address:
        left.bind(address.removeprefix("unix:"))
    view = daemon.until(lambda view: view.data["warnings"])

    assert ("asking the kubelet" in view.data["warnings"][0], view.verdict) == (True, "fine")
