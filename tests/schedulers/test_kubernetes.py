import contextlib
import json
import ssl

import httpx
import pytest

from rig.daemon import eventually
from rig.host import GIB
from rig.names import NVIDIA_TYPES
from rig.programs import REPOSITORY, free_port, output, program, running

PODS = "/api/v1/namespaces/default/pods"


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    """A real API server, with etcd and the scheduler."""
    folder = tmp_path_factory.mktemp("kubernetes")
    etcd, peer, port = (f"http://127.0.0.1:{free_port()}" for _ in range(3))
    url = port.replace("http", "https")
    output(program("openssl"), "genrsa", "-out", folder / "sa.key", "2048")
    (folder / "tokens.csv").write_text("token,admin,1,system:masters\n")
    kubeconfig = {
        "apiVersion": "v1",
        "kind": "Config",
        "clusters": [{"name": "c", "cluster": {"server": url, "insecure-skip-tls-verify": True}}],
        "users": [{"name": "u", "user": {"token": "token"}}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    }
    (folder / "kubeconfig").write_text(json.dumps(kubeconfig))
    with contextlib.ExitStack() as stack:

        def start(name, flags):
            stack.enter_context(
                running(folder / f"{name}.log", program(name), *flags.split(), cwd=folder)
            )

        start(
            "etcd",
            f"--listen-client-urls={etcd} --advertise-client-urls={etcd} --listen-peer-urls={peer}",
        )
        start(
            "kube-apiserver",
            f"""--etcd-servers={etcd} --bind-address=127.0.0.1 --advertise-address=127.0.0.1
            --secure-port={url.rpartition(":")[2]} --endpoint-reconciler-type=none --cert-dir=certs
            --token-auth-file=tokens.csv --service-cluster-ip-range=10.0.0.0/24
            --service-account-key-file=sa.key --service-account-signing-key-file=sa.key
            --service-account-issuer=https://localhost --allow-privileged=true
            --disable-admission-plugins=ServiceAccount,TaintNodesByCondition""",
        )
        headers = {"Authorization": "Bearer token"}
        client = httpx.Client(base_url=url, headers=headers, verify=False, trust_env=False)

        def ready():
            with contextlib.suppress(httpx.TransportError, ssl.SSLError):
                return (
                    client.get("/readyz").is_success
                    and client.get("/api/v1/namespaces/default").is_success
                )

        eventually(ready, 90)
        start("kube-scheduler", "--kubeconfig=kubeconfig --secure-port=0 --leader-elect=false")
        client.kubeconfig = folder / "kubeconfig"
        yield client


def accepted(response):
    assert response.is_success, response.text
    return response.json()


def add_node(api, name, patch):
    """Make a node, and patch it with the command that the docs give."""
    size = {"cpu": "8", "memory": "8Gi", "pods": "10"}
    accepted(
        api.post("/api/v1/nodes", json={"metadata": {"name": name}, "status": {"capacity": size}})
    )
    flags = [f"--kubeconfig={api.kubeconfig}", f"--cache-dir={api.kubeconfig}.cache"]
    command = f"patch node {name} --subresource=status --type=merge --patch-file=/dev/stdin"
    output(program("kubectl"), *flags, *command.split(), input=patch)
    return accepted(api.get(f"/api/v1/nodes/{name}"))


def place(api, name, expressions, **limits):
    """The node that the scheduler picks for a pod; None if it says that there is none."""
    terms = [{"key": key, "operator": op, "values": [value]} for key, op, value in expressions]
    affinity = {"nodeSelectorTerms": [{"matchExpressions": terms}]}
    spec = {
        "containers": [{"name": "job", "image": "none", "resources": {"limits": limits}}],
        "affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": affinity}},
    }
    accepted(api.post(PODS, json={"metadata": {"name": name}, "spec": spec}))

    def decided():
        pod = accepted(api.get(f"{PODS}/{name}"))
        return pod["status"].get("conditions") and pod

    return eventually(decided, 60)["spec"].get("nodeName")


def test_labels_for_every_kind_of_name_are_accepted(api, host, cli):
    for name in [*NVIDIA_TYPES, "NVIDIA " + "Very Long " * 8, "NVIDIA évil\nx=y", "NVIDIA ()"]:
        host.add_nvidia(name=name)
    host.add_nvidia()[0].split({0: "1g.10gb+me"})
    host.add_metax(name="MXC500 VF")
    host.add_tpus(1)
    settings = {"resources__example.com/odd:name": "0.5"}
    patch = cli("export", "kubernetes", "--format", "patch", **settings).stdout

    node = add_node(api, "odd", patch)

    lines = cli("export", "kubernetes", **settings).stdout.splitlines()[1:]
    assert node["metadata"]["labels"] == dict(line.split("=") for line in lines)
    assert node["metadata"]["labels"]["nodetally/H100-MIG-1g.10gb-me.count"] == "1"


def test_the_scheduler_places_pods_by_type_memory_and_share(api, host, cli):
    (gpu,) = host.add_nvidia()
    for node, name, gibibytes in [
        ("small", "A10G", 24),
        ("large", "A10G", 48),
        ("other", "L40S", 48),
    ]:
        gpu.set(name=f"NVIDIA {name}", memory=gibibytes * GIB)
        add_node(
            api, node, cli("export", "kubernetes", "--format=patch", limits__GPU="400m").stdout
        )
    wish = [("ray.io/accelerator-type", "In", "A10G"), ("nodetally/A10G.memory-mib", "Gt", "40000")]
    share = {"nodetally/gpu-milli": "400"}

    assert place(api, "first", wish, **share) == "large"
    assert place(api, "second", wish, **share) is None


def test_the_api_server_accepts_the_daemonset(api):
    manifest = (REPOSITORY / "config/daemonset.yaml").read_text()
    path = "/apis/apps/v1/namespaces/kube-system/daemonsets?dryRun=All&fieldValidation=Strict"

    def post(text):
        return api.post(path, content=text, headers={"Content-Type": "application/yaml"})

    assert accepted(post(manifest))["kind"] == "DaemonSet"
    assert post(manifest.replace("livenessProbe", "livenessProb")).status_code == 400
