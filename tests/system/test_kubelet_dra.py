"""The chart with DRA under a real kubelet and containerd, in qemu.

The GPUs are the fake NVML's, their device files are copies of /dev/zero, and the vendor's CDI file
is written here.
"""

import json

import yaml

from rig import guest as guests
from rig.daemon import eventually
from rig.dra import asking, having
from rig.host import GIB, Host
from rig.kubernetes import CLAIMS, EVENTS, PODS, Node
from rig.stage import PATIENCE, Stage

LOOK = """
for file in /dev/nvidia*; do [ -c $file ] && echo -n "$file "; done
echo "share=$NODETALLY_GPU_SHARE library=$(busybox cat /opt/libcuda.so 2>/dev/null)"
"""


def vendors_file(gpu):
    """In the shape that `nvidia-ctk cdi generate` writes, for the first GPU only."""
    own = {"deviceNodes": [{"path": "/dev/nvidia0"}]}
    library = {"hostPath": "/srv/libcuda.so", "containerPath": "/opt/libcuda.so"}
    common = {
        "deviceNodes": [{"path": "/dev/nvidiactl"}],
        "mounts": [library | {"options": ["ro", "bind"]}],
    }
    devices = [{"name": gpu.uuid, "containerEdits": own}]
    spec = {"cdiVersion": "0.5.0", "kind": "nvidia.com/gpu", "devices": devices}
    return yaml.safe_dump(spec | {"containerEdits": common})


class Scene(Stage):
    def start(self, name, **claim):
        claims = [{"name": "gpu", **claim}]
        self.run_pod(name, LOOK, {"claims": [{"name": "gpu"}]}, resourceClaims=claims)

    def start_on(self, name, gpu, count):
        self.api.create(CLAIMS, name, spec={"devices": asking(count, having("uuid", gpu.uuid))})
        self.start(name, resourceClaimName=name)

    def adapter_registers(self, times, restarts=0):
        log = f"/var/log/pods/kube-system_*/adapter/{restarts}.log"
        command = f"cat {log} | grep -c 'has registered' || true"
        eventually(lambda: int(self.guest.run(command).split()[-1]) >= times, PATIENCE)

    def prepared(self):
        return int(self.guest.run("ls /run/cdi | wc -l"))


def test_a_pod_sees_only_its_own_gpu_whatever_is_restarted(api, tmp_path):
    guests.fill(root := tmp_path / "root", api)
    listed, bare, spare = gpus = Host(root / "srv/fake").add_nvidia(3, memory=80 * GIB)
    (root / "etc/cdi").mkdir()
    (root / "etc/cdi/nvidia.yaml").write_text(vendors_file(listed))
    (root / "srv/libcuda.so").write_text("mounted")
    node = Node(api, "gpu-17")

    with guests.booted(root) as guest:
        scene = Scene(api, guest)
        guest.run("for name in 0 1 2 ctl; do mknod -m 666 /dev/nvidia$name c 1 5; done")
        scene.install_chart("dra.enabled=true", "dra.shards=10", LD_LIBRARY_PATH="/srv/fake/lib")
        node.comes_to_offer(*gpus, timeout=PATIENCE)
        scene.adapter_registers(1)

        scene.start("first", resourceClaimTemplateName="nodetally-gpu-share-10")
        assert scene.sees("first") == "/dev/nvidia0 /dev/nvidiactl share=0.4 library=mounted"
        scene.start("whole", resourceClaimTemplateName="nodetally-whole-gpu-10")
        assert scene.sees("whole") == "/dev/nvidia1 /dev/nvidiactl share=1 library="
        running = {name: scene.container(name)["containerID"] for name in ("first", "whole")}
        scene.passed("each pod sees its own GPU, by the vendor's CDI device or by ours")

        old = node.slice["metadata"]["uid"]
        guest.run("systemctl restart kubelet")
        scene.adapter_registers(2)
        node.comes_to_offer(*gpus, timeout=PATIENCE)
        scene.start_on("second", spare, 3)
        assert scene.sees("second") == "/dev/nvidia2 /dev/nvidiactl share=0.3 library="
        assert (node.slice["metadata"]["uid"] != old, node.offers()) == (True, "0")
        scene.passed("the kubelet is restarted, and the slice that it deletes is published again")

        adapter = (
            "ctr -n k8s.io containers ls -q 'labels.\"io.kubernetes.container.name\"==adapter'"
        )
        guest.run(f"ctr -n k8s.io tasks kill -s KILL $({adapter})")
        scene.adapter_registers(1, restarts=1)
        scene.start_on("third", listed, 2)
        assert scene.sees("third") == "/dev/nvidia0 /dev/nvidiactl share=0.2 library=mounted"
        scene.passed("the plugin is killed and restarted")

        guest.run("systemctl kill -s STOP kubelet")
        scene.start_on("late", spare, 1)
        eventually(lambda: api.get(f"{PODS}/late")["spec"].get("nodeName"), PATIENCE)
        guest.run(f"echo '{spare.key} 8 79' >>/srv/fake/nvml.scenario.events")
        node.comes_to_offer(listed, bare, timeout=PATIENCE)
        guest.run("systemctl kill -s CONT kubelet")
        selector = "involvedObject.name=late"
        eventually(
            lambda: "xid_79" in json.dumps(api.get(EVENTS, fieldSelector=selector)), PATIENCE
        )
        assert "running" not in scene.container("late").get("state", {})
        assert "running" in scene.container("second")["state"]
        scene.passed("a GPU that dies after it was allocated is refused, and its pod runs on")

        assert {name: scene.container(name)["containerID"] for name in running} == running
        assert scene.prepared() == 4
        api.http.delete(PODS)
        eventually(lambda: not api.get(PODS)["items"], PATIENCE)
        assert scene.prepared() == 0
        scene.passed("the first pods outlast it all, and their claims are released")

        api.kubectl("delete", "daemonset", "nodetally", "--namespace=kube-system")
        # No garbage collector runs here.
        api.kubectl("delete", "pods", "--all", "--namespace=kube-system", "--wait=false")
        eventually(lambda: node.slice is None, PATIENCE)
        scene.passed("the kubelet removes the slice of an adapter that has ended")
