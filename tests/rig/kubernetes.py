"""A real API server, with etcd and the scheduler. Nodes are only objects: no kubelet runs."""

import contextlib
import json
import ssl

import httpx
import yaml

from rig.daemon import COMMAND, eventually
from rig.programs import REPOSITORY, free_port, output, program, running

CHART = REPOSITORY / "config/helm/nodetally"
NODES = "/api/v1/nodes"
PODS = "/api/v1/namespaces/default/pods"
EVENTS = "/api/v1/namespaces/default/events"
DRA = "/apis/resource.k8s.io/v1"
SLICES, CLASSES = f"{DRA}/resourceslices", f"{DRA}/deviceclasses"
CLAIMS = f"{DRA}/namespaces/default/resourceclaims"
MERGE = {"Content-Type": "application/merge-patch+json"}


def accepted(response):
    assert response.is_success, response.text
    return response.json()


class ControlPlane:
    def __init__(self, folder, stack):
        self.folder, self._stack = folder, stack
        self.port = free_port()
        self.url = f"https://127.0.0.1:{self.port}"
        self._etcd, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
        output(program("openssl"), "genrsa", "-out", folder / "sa.key", "2048")
        (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
        self.http = self.client("token")
        self.kubeconfig = self.write_kubeconfig("admin", "token")
        urls = f"--listen-client-urls={self._etcd} --advertise-client-urls={self._etcd}"
        self._start("etcd", f"{urls} --listen-peer-urls={peer} --unsafe-no-fsync")
        self.start_server()
        self._start("kube-scheduler", "--kubeconfig=admin --secure-port=0 --leader-elect=false")

    def _start(self, name, flags):
        log = self.folder / f"{name}.log"
        return self._stack.enter_context(
            running(log, program(name), *flags.split(), cwd=self.folder)
        )

    def start_controllers(self, *names):
        flags = "--kubeconfig=admin --secure-port=0 --leader-elect=false"
        # Else it makes this folder below /usr/libexec.
        flags += " --flex-volume-plugin-dir=volume-plugins --root-ca-file=certs/apiserver.crt"
        self._start("kube-controller-manager", f"{flags} --controllers={','.join(names)}")

    def start_server(self):
        self.server = self._start(
            "kube-apiserver",
            f"""--etcd-servers={self._etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={self.port} --endpoint-reconciler-type=none --cert-dir=certs
            --token-auth-file=tokens.csv --authorization-mode=RBAC
            --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --service-account-issuer=https://localhost --allow-privileged=true
            --disable-admission-plugins=ServiceAccount,TaintNodesByCondition""",
        )

        def ready():
            with contextlib.suppress(httpx.TransportError, ssl.SSLError):
                paths = ("/readyz", "/api/v1/namespaces/default")
                return all(self.http.get(path).is_success for path in paths)

        eventually(ready, 90)

    def client(self, token):
        headers = {"Authorization": f"Bearer {token}"}
        return httpx.Client(base_url=self.url, headers=headers, verify=False, trust_env=False)

    def write_kubeconfig(self, name, token, url=None):
        cluster = {"server": url or self.url, "certificate-authority": "certs/apiserver.crt"}
        content = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": {"token": token}}],
            "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
            "current-context": "x",
        }
        (draft := self.folder / "draft").write_text(json.dumps(content))
        return draft.replace(self.folder / name)

    def kubectl(self, *arguments, **options):
        flags = [f"--kubeconfig={self.kubeconfig}", f"--cache-dir={self.folder}/cache"]
        return output(program("kubectl"), *flags, *arguments, **options)

    def helm(self, *arguments):
        home = {"HOME": str(self.folder)}
        return output(program("helm"), f"--kubeconfig={self.kubeconfig}", *arguments, env=home)

    def get(self, path, **query):
        return accepted(self.http.get(path, params=query))

    def create(self, path, name, **parts):
        return accepted(self.http.post(path, json={"metadata": {"name": name}, **parts}))

    def add_node(self, name):
        self.create(NODES, name, status={"capacity": {"cpu": "8", "memory": "8Gi", "pods": "10"}})
        return Node(self, name)

    def place(self, name, limits=(), **spec):
        """The node that the scheduler picks for a pod; None if it says that there is none."""
        container = {"name": "job", "image": "none", "resources": {"limits": dict(limits)}}
        self.create(PODS, name, spec={"containers": [container], **spec})

        def decided():
            pod = self.get(f"{PODS}/{name}")
            return pod["status"].get("conditions") and pod

        return eventually(decided, 60)["spec"].get("nodeName")

    def rendered(self, *values):
        """The chart's objects by kind, or by name for claims; and its text."""
        flags = [f"--set={value}" for value in values]
        text = self.helm("template", "nodetally", CHART, "--namespace=kube-system", *flags)
        parts = filter(None, yaml.safe_load_all(text))
        return {
            part["metadata"]["name"] if "Claim" in part["kind"] else part["kind"]: part
            for part in parts
        }, text

    def adapter(self, host, *arguments, kubeconfig=None, env=()):
        """Run `nodetally kubernetes` until the test ends."""
        env = host.environment(KUBECONFIG=str(kubeconfig or self.kubeconfig), **dict(env))
        log = host.folder / f"adapter-{free_port()}.log"
        return self.of_test.enter_context(running(log, *COMMAND, "kubernetes", *arguments, env=env))

    @contextlib.contextmanager
    def emptied_afterwards(self):
        with contextlib.ExitStack() as self.of_test:
            self.of_test.callback(self._release_claims)
            for path in (CLAIMS, SLICES, CLASSES, PODS, NODES, EVENTS):
                self.of_test.callback(self.http.delete, f"{path}?gracePeriodSeconds=0")
            yield

    def _release_claims(self):
        """No controller runs that would."""
        for claim in self.get(CLAIMS)["items"]:
            path = f"{CLAIMS}/{claim['metadata']['name']}"
            self.http.patch(path, json={"metadata": {"finalizers": None}}, headers=MERGE)


class Node:
    """A Node object, read anew each time."""

    def __init__(self, api, name):
        self.api, self.name, self.path = api, name, f"{NODES}/{name}"

    def read(self):
        return self.api.get(self.path)

    def patch(self, body, part=""):
        headers = {"Content-Type": "application/strategic-merge-patch+json"}
        return accepted(self.api.http.patch(self.path + part, json=body, headers=headers))

    @property
    def labels(self):
        return self.read()["metadata"].get("labels", {})

    @property
    def taints(self):
        return [taint["key"] for taint in self.read()["spec"].get("taints", ())]

    @property
    def conditions(self):
        return {found["type"]: found for found in self.read()["status"].get("conditions", ())}

    def comes_to(self, status, timeout=30):
        """Our condition, once it has a status."""

        def found():
            condition = self.conditions.get("AcceleratorUnhealthy", {})
            return condition.get("status") == status and condition

        return eventually(found, timeout)

    def offers(self, name="nodetally/gpu-milli"):
        return self.read()["status"]["allocatable"].get(name)

    @property
    def slice(self):
        """Ours; None if there is none."""
        selector = f"spec.nodeName={self.name},spec.driver=gpu.nodetally.io"
        ours, *others = self.api.get(SLICES, fieldSelector=selector)["items"] or [None]
        assert not others
        return ours

    @property
    def devices(self):
        """The UUID of each device of the slice, by its name."""
        found = (self.slice or {"spec": {}})["spec"].get("devices") or ()
        return {device["name"]: device["attributes"]["uuid"]["string"] for device in found}

    def comes_to_offer(self, *gpus, timeout=30):
        """Wait until the slice has devices of these GPUs and no others."""
        eventually(lambda: set(self.devices.values()) == {gpu.uuid for gpu in gpus}, timeout)

    def events(self, reason):
        selector = f"involvedObject.name={self.name},reason={reason}"
        return self.api.get(EVENTS, fieldSelector=selector)["items"]


@contextlib.contextmanager
def control_plane(folder):
    with contextlib.ExitStack() as stack:
        yield ControlPlane(folder, stack)
