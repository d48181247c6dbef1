"""The chart, installed by the real Helm."""

import os
import shutil
from pathlib import Path

import httpx
import pytest
import yaml

from rig.certificates import issue, key_of
from rig.daemon import eventually
from rig.kubernetes import CHART, EVENTS, MERGE, SLICES, accepted
from rig.programs import REPOSITORY, output, program

NAMESPACE = "/api/v1/namespaces/kube-system"


@pytest.fixture
def pod_token(api, request):
    """Installs the chart. Gives the token that a pod of its account would get on a node."""
    api.helm(
        "install", "nodetally", CHART, "--namespace=kube-system", *getattr(request, "param", ())
    )
    pods = f"{NAMESPACE}/pods"

    def token(pod, node):
        spec = {"containers": [{"name": "c", "image": "none"}], "serviceAccountName": "nodetally"}
        api.create(pods, pod, spec=spec | {"nodeName": node})
        bound = {"boundObjectRef": {"apiVersion": "v1", "kind": "Pod", "name": pod}}
        path = f"{NAMESPACE}/serviceaccounts/nodetally/token"
        return api.create(path, "nodetally", spec=bound)["status"]["token"]

    yield token
    api.http.delete(f"{pods}?gracePeriodSeconds=0")
    api.helm("uninstall", "nodetally", "--namespace=kube-system")


@pytest.mark.parametrize(
    "values",
    [
        (),
        ("kernelLog=false", "taint=true", "dra.enabled=true", "dra.kubeletDir=/k"),
        ("devicePlugin.enabled=true", "tokenSecret=t", "tlsSecret=c", "driverRoot=/opt/nvidia"),
        ("taint=true", "taintKey=example.com/bad", "env[0].name=TZ", "env[0].value=UTC"),
        ("driverAccess=runtime", "kernelLog=true", "devicePlugin.enabled=true"),
        ("driverAccess=runtime", "runtimeClassName=x", "dra.enabled=true", "dra.shards=32"),
    ],
)
def test_the_api_server_accepts_each_form(api, values):
    _, text = api.rendered(*values)

    said = api.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", input=text)

    assert "daemonset.apps/nodetally created" in said


def test_the_rules_are_the_ones_that_are_tested(api):
    parts, _ = api.rendered("prometheusRule.enabled=true", "podMonitor.enabled=true")

    rules = yaml.safe_load((REPOSITORY / "config/rules.yml").read_text())
    assert parts["PrometheusRule"]["spec"] == rules
    assert parts["PodMonitor"]["spec"]["selector"] == parts["DaemonSet"]["spec"]["selector"]
    assert parts["PodMonitor"]["spec"]["podMetricsEndpoints"][0]["honorLabels"] is True


def pod_of(api, *values):
    return api.rendered(*values)[0]["DaemonSet"]["spec"]["template"]["spec"]


def variables_of(container):
    return {entry["name"]: entry["value"] for entry in container["env"] if "value" in entry}


def test_the_pod_monitor_can_scrape_dcgm_exporters_names_as_a_job_of_their_own(api):
    values = ("podMonitor.enabled=true", "podMonitor.dcgm=true", "podMonitor.dcgmHonorLabels=false")
    monitor = api.rendered(*values, "tokenSecret=t", "tlsSecret=c")[0]["PodMonitor"]

    own, dcgm = monitor["spec"]["podMetricsEndpoints"]

    assert [(e["path"], e["honorLabels"]) for e in (own, dcgm)] == [
        ("/metrics", True),
        ("/metrics/dcgm", False),
    ]
    assert [rule["targetLabel"] for rule in dcgm["relabelings"]] == ["instance", "job"]
    assert (dcgm["scheme"], dcgm["authorization"]["credentials"]["name"]) == ("https", "t")


@pytest.mark.parametrize(
    ("values", "reads_log", "is_privileged"),
    [
        ((), "true", True),
        (("kernelLog=false",), "false", True),
        (("driverAccess=runtime",), "false", False),
        (("driverAccess=runtime", "kernelLog=true"), "true", True),
    ],
)
def test_the_kernel_log_is_read_unless_that_would_cost_an_unprivileged_pod(
    api, values, reads_log, is_privileged
):
    daemon = pod_of(api, *values)["containers"][0]

    assert variables_of(daemon)["NODETALLY_KERNEL_LOG"] == reads_log
    assert daemon["securityContext"].get("privileged", False) is is_privileged


def test_the_relay_and_dra_exclude_each_other(api):
    with pytest.raises(AssertionError, match="exclude each other"):
        api.rendered("devicePlugin.enabled=true", "dra.enabled=true")


@pytest.mark.parametrize(
    ("labels", "is_placed"),
    [
        ({}, True),
        ({"nvidia.com/gpu.deploy.dcgm-exporter": "true"}, True),
        ({"nvidia.com/gpu.deploy.dcgm-exporter": "false"}, True),
        ({"nvidia.com/gpu.deploy.dcgm-exporter": "paused-for-driver-upgrade"}, False),
        ({"nvidia.com/gpu.deploy.client": "paused-for-mig-change"}, False),
        ({"kubernetes.io/os": "windows"}, False),
    ],
)
def test_the_pod_keeps_off_windows_and_off_a_node_that_the_operator_is_changing(
    api, labels, is_placed
):
    api.add_node("gpu-17").patch({"metadata": {"labels": {"kubernetes.io/os": "linux"} | labels}})
    pod = pod_of(api)

    placed = api.place("pod", nodeSelector=pod["nodeSelector"], affinity=pod["affinity"])

    assert (placed == "gpu-17") is is_placed


def test_values_that_were_kept_from_the_last_release_still_work(api, tmp_path):
    """With `--reuse-values`, Helm gives the new templates the old chart's values and no others."""
    shutil.copytree(CHART, chart := tmp_path / "chart")
    shutil.copy(REPOSITORY / "tests/fixtures/released-values.yaml", chart / "values.yaml")

    chosen = "podMonitor.enabled=true,taint=true,dra.enabled=true,kubeletDir=/k"
    text = api.helm("template", "nodetally", chart, f"--set={chosen}")

    assert 'path: "/k/plugins_registry"' in text
    parts = [part for part in yaml.safe_load_all(text) if part and part["kind"] != "PodMonitor"]
    flags = ("--dry-run=server", "--validate=strict", "-f", "-")
    assert "daemonset.apps/nodetally" in api.kubectl("apply", *flags, input=yaml.dump_all(parts))


def test_the_containers_find_each_other_with_a_token_and_a_certificate(api, host, serve):
    """Each runs with the chart's own variables, and only the files that the chart mounts for it."""
    host.add_nvidia()
    node = api.add_node("gpu-17")
    certificate = issue(host.folder, "server", issue(host.folder, "ca"))
    secret = {"token": b"sesame", "tls.crt": certificate.read_bytes()}
    secret["tls.key"] = key_of(certificate).read_bytes()
    pod = pod_of(api, "tokenSecret=t", "tlsSecret=c", "devicePlugin.enabled=true")
    volumes = {volume["name"]: volume["secret"] for volume in pod["volumes"] if "secret" in volume}

    def settings_of(container):
        root = host.folder / container["name"]
        for mount in (mount for mount in container["volumeMounts"] if mount["name"] in volumes):
            (folder := root / mount["mountPath"][1:]).mkdir(parents=True)
            items = volumes[mount["name"]].get("items")
            for key in [item["key"] for item in items] if items else ("tls.crt", "tls.key"):
                (folder / key).write_bytes(secret[key])
        ours = variables_of(container)
        files = {name: f"{root}{value}" for name, value in ours.items() if name.endswith("_FILE")}
        place = {"NODETALLY_STATE_DIR": str(root / "state")}
        return files | place | {"NODETALLY_LISTEN": ours["NODETALLY_LISTEN"]}

    of_daemon, of_adapter, of_relay = map(settings_of, pod["containers"])
    serve(env=of_daemon, listen=of_daemon["NODETALLY_LISTEN"])
    for address in ("127.0.0.1", "[::1]"):
        asking = httpx.Client(base_url=f"https://{address}:24790", verify=False, trust_env=False)
        assert [asking.get(path).status_code for path in ("/healthz", "/metrics")] == [200, 401]
    api.adapter(host, env=of_adapter)
    node.comes_to("False")
    assert of_relay.keys() == of_adapter.keys()
    assert [file.parts[-4] for file in host.folder.glob("*/etc/*/tls.key")] == ["daemon"]


def test_the_manuals_commands_leave_no_taint_and_no_condition(api, host, serve):
    host.add_nvidia()[0].fail(15)
    node, other = api.add_node("gpu-17"), api.add_node("other")
    node.patch({"status": {"conditions": [{"type": "Ready", "status": "True"}]}}, "/status")
    serve()
    adapter = api.adapter(host, "--taint")
    node.comes_to("True")
    adapter.terminate()
    adapter.wait()
    manual = (REPOSITORY / "docs/kubernetes.md").read_text().partition("## Removing it")[2]
    script = manual.partition("```sh\n")[2].partition("```")[0].partition("\n")[2]
    path = f"{Path(program('kubectl')).parent}:{os.environ['PATH']}"

    output(
        "sh", "-ec", script, env={"PATH": path, "KUBECONFIG": api.kubeconfig, "HOME": host.folder}
    )

    assert (node.taints, list(node.conditions), other.taints) == ([], ["Ready"], [])


@pytest.mark.parametrize("access", ["host", "runtime"])
def test_the_daemon_can_read_the_names_of_pods_and_change_nothing_there(api, access):
    pod = api.rendered(f"driverAccess={access}")[0]["DaemonSet"]["spec"]["template"]["spec"]
    daemon = pod["containers"][0]
    on_host = {volume["name"]: volume.get("hostPath", {}).get("path") for volume in pod["volumes"]}

    assert {"name": "NODETALLY_HOST_ROOT", "value": "/host"} in daemon["env"]
    for folder in ("/var/log/pods", "/var/log/containers"):
        (mount,) = (
            mount
            for mount in daemon["volumeMounts"]
            if f"/host{folder}".startswith(mount["mountPath"])
        )
        assert f"/host{on_host[mount['name']]}".rstrip("/") == mount["mountPath"]
        assert mount["readOnly"]


def test_the_account_can_write_only_about_its_own_node(api, pod_token):
    own, other = api.add_node("gpu-17"), api.add_node("other")
    account = api.client(pod_token("pod", own.name))

    def write(node, part=""):
        patch = {"metadata": {"labels": {"written": "yes"}}}
        return account.patch(f"{node.path}{part}?dryRun=All", json=patch, headers=MERGE)

    def tell(node):
        about = {"kind": "Node", "name": node.name}
        return account.post(EVENTS, json={"metadata": {"name": node.name}, "involvedObject": about})

    # The server takes a moment to load a new policy.
    eventually(lambda: "only about the node that it runs on" in write(other).text)
    assert [write(other, "/status").status_code, tell(other).status_code] == [422, 422]
    for response in (write(own), write(own, "/status"), tell(own)):
        accepted(response)
    assert account.get(f"{NAMESPACE}/secrets").status_code == 403
    assert account.get(SLICES).status_code == 403


@pytest.mark.parametrize("pod_token", [["--set=dra.enabled=true,dra.shards=10"]], indirect=True)
def test_with_dra_the_account_publishes_its_own_slice_and_no_other(api, host, serve, pod_token):
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    token = pod_token("pod", node.name)
    serve()
    api.adapter(host, "--dra", "--shards=10", kubeconfig=api.write_kubeconfig("pod", token))
    node.comes_to_offer(gpu)
    account, own = api.client(token), node.slice["spec"]

    def write(**changes):
        body = {"metadata": {"name": "second"}, "spec": own | changes}
        return account.post(f"{SLICES}?dryRun=All", json=body)

    eventually(lambda: "only about the node that it runs on" in write(nodeName="other").text)
    assert write(driver="gpu.example.com").status_code == 422
    assert write(nodeName=None, allNodes=True).status_code == 422
    assert write(pool=own["pool"] | {"name": "other"}).status_code == 422
    accepted(write())
    gpu.fail(15)
    node.comes_to_offer()


@pytest.mark.parametrize("pod_token", [["--set=dra.enabled=true"]], indirect=True)
def test_an_upgrade_can_change_the_shards(api, pod_token):
    values = "--set=dra.enabled=true,dra.shards=4"

    api.helm("upgrade", "nodetally", CHART, "--namespace=kube-system", values)

    assert api.kubectl("get", "resourceclaimtemplates", "-o=name").count("-4\n") == 3


def test_the_charts_command_works_under_its_account_and_takes_a_new_token(
    api, host, serve, pod_token
):
    (gpu,) = host.add_nvidia()
    node = api.add_node("gpu-17")
    pod = api.rendered("taint=true")[0]["DaemonSet"]["spec"]["template"]["spec"]
    _, *arguments = (
        word.replace("$(NODE_NAME)", node.name) for word in pod["containers"][1]["args"]
    )
    serve(listen="127.0.0.1:24790")
    kubeconfig = api.write_kubeconfig("pod", "expired")
    adapter = api.adapter(host, *arguments, kubeconfig=kubeconfig)
    adapter.says("Unauthorized")

    api.write_kubeconfig("pod", pod_token("pod", node.name))
    node.comes_to("False")
    gpu.fail(15)

    eventually(lambda: node.events("AcceleratorFault"))
    assert (node.taints, "may not watch" in adapter.log) == (["nodetally/unhealthy"], False)
