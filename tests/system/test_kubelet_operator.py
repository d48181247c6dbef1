"""The chart under a real kubelet and containerd, in qemu, on a node like the GPU Operator's.

The GPUs are the fake NVML's, which lies where the Operator's driver container puts the real one.
As there, the host's /dev has no device file of theirs. NVIDIA's device plugin is the stand-in.
"""

import json
import shutil

from rig import guest as guests
from rig.daemon import eventually
from rig.host import Host
from rig.kubernetes import PODS, Node
from rig.programs import REPOSITORY
from rig.stage import PATIENCE, Stage

GPU = "nvidia.com/gpu"
OUR_PODS = "/api/v1/namespaces/kube-system/pods"
PAUSING = "nvidia.com/gpu.deploy.dcgm-exporter"
SOCKET = "/var/lib/kubelet/device-plugins/nodetally/kubelet.sock"
# The container binds its whole root, with a /dev of its own, to /run/nvidia/driver.
START_DRIVER = """
root=$(mktemp -d /var/lib/container-XXXX)
lib=$root/usr/lib/x86_64-linux-gnu
mkdir -p $lib $root/dev /run/nvidia/driver
mount -t tmpfs tmpfs $root/dev
cp /srv/fake/lib/libnvidia-ml.so.1 $lib/libnvidia-ml.so.580.65.06
ln -s libnvidia-ml.so.580.65.06 $lib/libnvidia-ml.so.1
for name in ctl 0 1 2 3 4 5 6 7; do mknod -m 666 $root/dev/nvidia$name c 1 5; done
mount --rbind $root /run/nvidia/driver
"""
# How many processes have the library loaded.
HOLDERS = "grep -l libnvidia-ml /proc/[0-9]*/maps 2>/dev/null | wc -l"


def lay_out(root, host, gpus):
    (root / "srv/start-driver.sh").write_text(START_DRIVER)
    for gpu in gpus:
        shutil.copytree(host.root / host.function(gpu.id), root / "srv/bus" / gpu.id, symlinks=True)
    (root / "srv/rig").mkdir()
    for name in ("wire.py", "nvidia_plugin.py"):
        shutil.copy(REPOSITORY / "tests/rig" / name, root / "srv/rig")


def plugins_command(root, gpus):
    return f"-E PYTHONPATH=/srv python3 -m rig.nvidia_plugin {' '.join(g.uuid for g in gpus)}"


class Scene(Stage):
    def __init__(self, api, guest):
        super().__init__(api, guest)
        self.node = Node(api, "gpu-17")

    def ask(self, path="/v1/node"):
        """The daemon's answer; empty while it gives none."""
        return self.guest.run(f"curl -sf http://127.0.0.1:24790{path} || true")

    def daemon_says(self, condition):
        def found():
            return (text := self.ask()) and condition(node := json.loads(text)) and node

        return eventually(found, PATIENCE)

    def comes_to_offer(self, count):
        eventually(lambda: self.node.offers(GPU) == str(count), PATIENCE)

    def gpus_of_new_pod(self, name, count):
        self.run_pod(name, "echo $NVIDIA_VISIBLE_DEVICES", {"limits": {GPU: count}})
        return set(self.sees(name).split(","))

    def delete_pods(self):
        self.api.http.delete(PODS)
        eventually(lambda: not self.api.get(PODS)["items"], PATIENCE)

    def relay_registers(self, times, restarts=0):
        log = f"/var/log/pods/kube-system_*/device-plugin/{restarts}.log"
        command = f"cat {log} | grep -c 'is registered' || true"
        eventually(lambda: int(self.guest.run(command).split()[-1]) >= times, PATIENCE)


def test_beside_the_operator_the_node_is_healthy_and_one_bad_gpu_costs_one(api, tmp_path):
    guests.fill(root := tmp_path / "root", api)
    host = Host(root / "srv/fake")
    bad, *good = gpus = host.add_nvidia(8)
    host.nvml.set(control_file="/dev/nvidiactl")
    lay_out(root, host, gpus)
    plugin = plugins_command(root, gpus)

    with guests.booted(root) as guest:
        node = (scene := Scene(api, guest)).node
        guest.run("mount --bind /srv/bus /sys/bus/pci/devices")
        scene.install_chart()
        eventually(lambda: api.http.get(node.path).is_success, PATIENCE)
        assert "no_library" in node.comes_to("True", PATIENCE)["message"]
        guest.run("bash -e /srv/start-driver.sh")
        node.comes_to("False", PATIENCE)
        found = scene.daemon_says(lambda node: node["verdict"] == "fine")
        assert found["resources"]["allocatable"]["GPU"] == 8
        assert (found["kernel_log"]["state"], found["warnings"]) == ("ok", [])
        assert guest.run("ls /dev | grep -c nvidia || true") == "0"
        scene.passed("with the chart's defaults, a driver that comes late is found and is healthy")

        scene.install_chart("devicePlugin.enabled=true", "taint=true", "settings=processes = true")
        scene.daemon_says(lambda node: node["verdict"] == "fine" and "kubelet" in node["sources"])
        node.patch({"metadata": {"labels": {PAUSING: "paused-for-driver-upgrade"}}})
        eventually(lambda: not api.get(OUR_PODS)["items"], PATIENCE)
        assert guest.run(HOLDERS) == "0"
        guest.run("umount -R /run/nvidia/driver")
        node.patch({"metadata": {"labels": {PAUSING: "true"}}})
        assert "no_library" in node.comes_to("True", PATIENCE)["message"]
        guest.run("bash -e /srv/start-driver.sh")
        node.comes_to("False", PATIENCE)
        assert node.events("NodeTainted") == []
        scene.passed("it steps aside for an upgrade of the driver, and taints nothing")

        (old,) = (pod["metadata"]["uid"] for pod in api.get(OUR_PODS)["items"])
        scene.install_chart("devicePlugin.enabled=true", "settings=processes = true")
        eventually(lambda: old not in json.dumps(api.get(OUR_PODS)), PATIENCE)
        guest.run(f"systemd-run -u plugin -p Restart=always -E KUBELET_SOCKET={SOCKET} {plugin}")
        scene.comes_to_offer(8)
        scene.daemon_says(lambda node: node["verdict"] == "fine")
        assert scene.gpus_of_new_pod("all", 8) == {gpu.uuid for gpu in gpus}
        eventually(lambda: scene.ask("/metrics/dcgm").count('pod="all"') >= 8, PATIENCE)
        scene.delete_pods()
        scene.passed("a pod gets all eight through the relay, and is named in the metrics")

        guest.run(f"printf '\\n{bad.key}.fault=15' >>/srv/fake/nvml.scenario")
        scene.comes_to_offer(7)
        assert node.read()["status"]["capacity"][GPU] == "8"
        assert scene.gpus_of_new_pod("seven", 7) == {gpu.uuid for gpu in good}
        assert api.place("eighth", {GPU: 1}) is None
        scene.delete_pods()
        scene.passed("a GPU is lost: seven are offered, and no pod is given the eighth")

        guest.run("systemctl restart kubelet")
        scene.relay_registers(2)
        scene.comes_to_offer(7)
        assert scene.gpus_of_new_pod("again", 7) == {gpu.uuid for gpu in good}
        scene.passed("the kubelet is restarted")

        guest.run("sed -i /fault=15/d /srv/fake/nvml.scenario")
        scene.comes_to_offer(8)
        assert scene.gpus_of_new_pod("repaired", 1) == {bad.uuid}
        scene.passed("the GPU is repaired, and is given to the next pod")

        guest.run("systemctl restart plugin")
        scene.relay_registers(3)
        label = 'labels."io.kubernetes.container.name"==device-plugin'
        relay = f"ctr -n k8s.io containers ls -q '{label}'"
        guest.run(f"for id in $({relay}); do ctr -n k8s.io tasks kill -s KILL $id || true; done")
        scene.relay_registers(1, restarts=1)
        scene.comes_to_offer(8)
        assert [scene.container(name)["restartCount"] for name in ("again", "repaired")] == [0, 0]
        scene.delete_pods()
        assert len(scene.gpus_of_new_pod("last", 8)) == 8
        scene.passed("the plugin is restarted, and then the relay is killed")
