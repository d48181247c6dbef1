"""Claims, and the kubelet's side of a DRA plugin.

The field numbers are those in k8s.io/kubelet's pkg/apis/dra/v1 and pluginregistration/v1.
"""

import json
from typing import NamedTuple

from rig.daemon import eventually
from rig.kubernetes import CLAIMS, PODS
from rig.wire import channel, packed, texts, unpacked

DRIVER = "gpu.nodetally.io"
ONE_GPU = [{"matchAttribute": f"{DRIVER}/uuid"}]


def asking(count=1, *selectors, constraints=ONE_GPU):
    """The `devices` of a claim with one request."""
    chosen = [{"cel": {"expression": text}} for text in selectors]
    exactly = {"deviceClassName": DRIVER, "count": count, "selectors": chosen}
    return {"requests": [{"name": "gpu", "exactly": exactly}], "constraints": constraints}


def having(attribute, value):
    return f'device.attributes["{DRIVER}"].{attribute} == {json.dumps(value)}'


class Job:
    """A pod with a claim of its own, as the controller would make it from a template."""

    def __init__(self, api, name, devices):
        self.api, self.name = api, name
        self.uid = api.create(CLAIMS, name, spec={"devices": devices})["metadata"]["uid"]
        container = {"name": "job", "image": "none", "resources": {"claims": [{"name": "gpu"}]}}
        claims = [{"name": "gpu", "resourceClaimName": name}]
        api.create(PODS, name, spec={"containers": [container], "resourceClaims": claims})

    @property
    def pod(self):
        return self.api.get(f"{PODS}/{self.name}")

    def placed(self):
        """Wait until it has a node, and give the names of its devices."""
        eventually(lambda: self.pod["spec"].get("nodeName"), 60)
        allocation = self.api.get(f"{CLAIMS}/{self.name}")["status"]["allocation"]
        return [result["device"] for result in allocation["devices"]["results"]]

    def is_pending(self):
        """Wait until the scheduler has placed it, or found too few devices."""

        def decided():
            pod = self.pod
            said = json.dumps(pod["status"])
            return (pod["spec"].get("nodeName") or "cannot allocate all claims" in said) and pod

        return "nodeName" not in eventually(decided, 60)["spec"]


class Answer(NamedTuple):
    error: str
    # The requests, pool, name and CDI ids of each, by the numbers 1 to 4.
    devices: list

    @property
    def cdi_ids(self):
        return list(dict.fromkeys(id for device in self.devices for id in device[4]))


class Kubelet:
    """It connects anew for each call, so the plugin may restart between two."""

    def __init__(self, host):
        self.host, self.registry = host, host.root / "var/lib/kubelet/plugins_registry"
        self.registry.mkdir(parents=True)

    @property
    def sockets(self):
        return [file for file in self.registry.iterdir() if file.is_socket()]

    def _call(self, method, request):
        (socket,) = eventually(lambda: self.sockets)
        with channel(socket) as to:
            return to.unary_unary(method)(request, timeout=30, wait_for_ready=True)

    def register(self):
        """What the plugin says of itself."""
        info = texts(self._call("/pluginregistration.Registration/GetInfo", b""))
        self._call("/pluginregistration.Registration/NotifyRegistrationStatus", b"\x08\x01")
        return info

    def _about(self, method, jobs):
        claims = (packed(b"default", job.uid.encode(), job.name.encode()) for job in jobs)
        path = f"/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/{method}"
        entries = map(unpacked, unpacked(self._call(path, b"".join(map(packed, claims))))[1])
        by_uid = {entry[1][0].decode(): unpacked(entry[2][0]) for entry in entries}
        assert by_uid.keys() == {job.uid for job in jobs}
        return [by_uid[job.uid] for job in jobs]

    def prepare(self, *jobs):
        answers = [
            Answer(b"".join(fields[2]).decode(), list(map(texts, fields[1])))
            for fields in self._about("NodePrepareResources", jobs)
        ]
        return answers if len(jobs) > 1 else answers[0]

    def unprepare(self, job):
        """The error, if any."""
        return b"".join(self._about("NodeUnprepareResources", [job])[0][1]).decode()

    def container(self, answer):
        """The device files and variables that a runtime would find under the CDI ids."""
        assert not answer.error
        specs = [json.loads(f.read_text()) for f in self.host.root.glob(f"run/cdi/{DRIVER}*")]
        known = {
            f"{spec['kind']}={device['name']}": (spec["containerEdits"], device["containerEdits"])
            for spec in specs
            for device in spec["devices"]
        }
        edits = [edit for id in answer.cdi_ids for edit in known[id]]
        files = {node["path"] for edit in edits for node in edit.get("deviceNodes", ())}
        return files, dict(line.split("=", 1) for edit in edits for line in edit.get("env", ()))
