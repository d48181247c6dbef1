"""Running the chart, and pods beside it, under the kubelet of a guest."""

import time

import yaml

from rig import guest as guests
from rig.daemon import eventually
from rig.kubernetes import PODS

# Emulation is slow, and the more so on a busy machine.
PATIENCE = 900


class Stage:
    def __init__(self, api, guest):
        self.api, self.guest, self.began = api, guest, time.monotonic()

    def passed(self, what):
        print(f"\n{time.monotonic() - self.began:4.0f}s passed: {what}", end="", flush=True)

    def install_chart(self, *values, **more_variables):
        """As it is, but with the guest's Python, the fake's scenario, and no pod network."""
        name, tag = guests.IMAGE.split(":")
        image = (f"image.repository={name}", f"image.tag={tag}", "image.pullPolicy=Never")
        parts = list(filter(None, yaml.safe_load_all(self.api.rendered(*values, *image)[1])))
        (pod,) = (part["spec"]["template"]["spec"] for part in parts if part["kind"] == "DaemonSet")
        pod |= {"hostNetwork": True}
        pod["hostAliases"] = [{"ip": guests.SERVER_ADDRESS, "hostnames": [guests.SERVER]}]
        pod["volumes"] += [{"name": n, "hostPath": {"path": f"/{n}"}} for n in ("usr", "srv")]
        variables = more_variables | {
            "KUBERNETES_SERVICE_HOST": guests.SERVER,
            "KUBERNETES_SERVICE_PORT": str(self.api.port),
            "FAKE_NVML": "/srv/fake/nvml.scenario",
            "NODETALLY_DEADLINE": "1m",
            "NODETALLY_INIT_DEADLINE": "5m",
            "NODETALLY_MAX_AGE": "10m",
        }
        for container in pod["containers"]:
            container["volumeMounts"] += [{"name": n, "mountPath": f"/{n}"} for n in ("usr", "srv")]
            container["command"] = ["python3", "-m", "nodetally"]
            container["env"] += [
                {"name": name, "value": value} for name, value in variables.items()
            ]
        daemon = pod["containers"][0]
        daemon["args"] = ["serve"]
        # Their time limits are for real processors.
        del daemon["startupProbe"], daemon["livenessProbe"]
        self.api.kubectl("apply", "-f", "-", input=yaml.safe_dump_all(parts))

    def run_pod(self, name, script, resources, **spec):
        """A pod that runs a script which prints one line, and then waits."""
        command = ["sh", "-c", f"trap exit TERM\n{script}\nbusybox sleep inf & wait"]
        container = {
            "name": "job",
            "image": guests.IMAGE,
            "command": command,
            "resources": resources,
        }
        self.api.create(PODS, name, spec={"containers": [container], "hostNetwork": True, **spec})

    def container(self, name):
        return self.api.get(f"{PODS}/{name}")["status"].get("containerStatuses", [{}])[0]

    def sees(self, name):
        """The line that a pod has printed."""
        eventually(lambda: "running" in self.container(name).get("state", {}), PATIENCE)
        command = f"grep -h ' F ' /var/log/pods/default_{name}_*/job/0.log || true"
        return eventually(lambda: self.guest.run(command), PATIENCE).split(" ", 3)[3]
