import json
import shlex
import subprocess
import sys
from datetime import UTC, datetime

import pytest

from rig.daemon import eventually, run
from rig.host import GIB
from rig.vendors import FIXTURES


def flags(arguments):
    found = dict(
        argument.removeprefix("--").split("=", 1) for argument in arguments if "=" in argument
    )
    found["resources"] = json.loads(found["resources"])
    return found


@pytest.fixture
def ray(cli):
    def export(*arguments, **settings):
        result = cli("export", "ray", "--format=json", *arguments, **settings)
        data = json.loads(result.stdout)
        return flags(data["args"]), data["env"], result.stderr

    return export


def test_ray_gets_the_type_as_resource_and_label_and_no_needless_variable(host, ray):
    host.add_nvidia(2, name="NVIDIA A100-SXM4-40GB", memory=40 * GIB)

    found, env, notes = ray(resources__disk=2)

    assert (found["num-gpus"], env, notes) == ("2", {}, "")
    assert found["resources"] == {
        "TPU": 0,
        "accelerator_type:A100": 1,
        "accelerator_type:A100-40G": 1,
        "disk": 2,
    }
    assert "ray.io/accelerator-type=A100" in found["labels"].split(",")
    assert not {"num-cpus", "memory"} & found.keys()


@pytest.mark.parametrize(
    ("limit", "whole", "milli"), [("400m", "1", 400), ("2.5", "3", 2500), ("2", "2", None)]
)
def test_a_fraction_is_never_zero_nor_silently_rounded(host, ray, limit, whole, milli):
    host.add_nvidia(4)

    found, _, notes = ray(limits__GPU=limit, limits__CPU=limit)

    assert found["num-gpus"] == found["num-cpus"] == whole
    assert found["resources"].get("GPU_milli") == found["resources"].get("CPU_milli") == milli
    assert ("only the tasks that ask for it" in notes) == bool(milli)


def test_a_bad_gpu_is_left_out_by_uuid_or_by_index(host, ray, cli):
    first, bad, last = host.add_nvidia(3)
    bad.set(remap_failed=1)

    assert ray()[1] == {"CUDA_VISIBLE_DEVICES": f"{first.uuid},{last.uuid}"}
    assert ray("--ids=index")[1]["CUDA_VISIBLE_DEVICES"] == "0,2"
    assert "right only with CUDA_VISIBLE_DEVICES=" in cli("export", "ray").stderr
    assert cli("export", "ray", "--format=env").stdout.startswith(
        "export CUDA_VISIBLE_DEVICES=GPU-"
    )


def test_a_mixed_host_needs_a_choice_and_the_error_lists_them(host, ray, cli):
    host.add_nvidia()
    host.add_metax(2)
    host.add_tpus(4)

    refused = cli("export", "ray")
    found, _, _ = ray("--vendor=metax")

    assert (refused.exit_code, refused.stdout) == (2, "")
    assert "--vendor nvidia --type H100 | --vendor metax --type MXC500" in refused.stderr
    assert (found["num-gpus"], found["resources"]) == (
        "2",
        {"TPU": 0, "accelerator_type:MXC500": 1},
    )
    assert ray("--vendor=google")[0]["resources"] == {"TPU": 4, "accelerator_type:TPU-V6E": 1}
    assert cli("export", "ray", "--type=L4").exit_code == 2


def test_a_devices_name_stays_text_in_a_shell_and_in_a_feature_file(host, cli):
    name = "x'; touch hacked; $(touch hacked)\nevil=1"
    host.add_metax(name=name)

    arguments = cli("export", "ray").stdout
    words = subprocess.check_output(
        ["sh", "-c", f"printf '%s\\0' {arguments}"], cwd=host.folder, text=True
    )
    kuberay = cli("export", "ray", "--format=kuberay").stdout.splitlines()

    assert f"accelerator_type:{name}" in flags(words.split("\0"))["resources"]
    assert not (host.folder / "hacked").exists()
    (quoted,) = (json.loads(line.partition(": ")[2]) for line in kuberay if "resources:" in line)
    assert f"accelerator_type:{name}" in json.loads(*shlex.split(quoted))
    assert all(
        line.startswith(("#", "nodetally/", "ray.io/"))
        for line in cli("export", "kubernetes").stdout.splitlines()
    )


def test_kuberay_gets_labels_as_a_field_of_the_group(host, cli):
    host.add_nvidia()

    parameters, labels = cli("export", "ray", "--format=kuberay-group").stdout.split("\nlabels:\n")
    older = cli("export", "ray", "--format=kuberay")

    assert "labels" not in parameters
    assert '  "ray.io/accelerator-type": "H100"' in labels.splitlines()
    assert "\n  labels: " in older.stdout
    assert "kuberay-group" in older.stderr


def test_a_memory_limit_says_what_ray_adds_to_it(host, ray):
    found, _, notes = ray(limits__memory="16Gi")

    assert (found["memory"], "object store" in notes) == (str(16 * GIB), True)


@pytest.mark.long
def test_ray_start_merges_the_users_arguments_and_passes_on_rays_status(host):
    _, good = host.add_nvidia(2)
    (fake := host.folder / "ray").write_text(
        f"#!{sys.executable}\nimport json, os, sys\n"
        "print(json.dumps([sys.argv[1:], os.environ['CUDA_VISIBLE_DEVICES']])); sys.exit(7)"
    )
    fake.chmod(0o755)
    mine = [
        "--head",
        "--resources",
        '{"mine": 1}',
        "--labels=team=a",
        "--num-cpus",
        "3",
        "--port=1",
    ]

    result = run(
        host, "ray-start", *mine, env={"PATH": str(host.folder), "CUDA_VISIBLE_DEVICES": "1"}
    )

    arguments, visible = json.loads(result.stdout)
    found = flags(arguments)
    assert (result.returncode, arguments[:3], visible) == (
        7,
        ["start", "--head", "--port=1"],
        good.uuid,
    )
    assert (found["num-cpus"], found["num-gpus"], found["resources"]["mine"]) == ("3", "1", 1)
    assert {"team=a", "ray.io/accelerator-type=H100"} <= set(found["labels"].split(","))


def test_kubernetes_gets_integers_and_an_expiry_first(host, cli):
    host.add_nvidia(2)[0].set(remap_failed=1)

    expiry, *lines = cli(
        "export", "kubernetes", limits__GPU="400m", **{"labels__nvidia.com/gpu": "x"}
    ).stdout.splitlines()

    assert datetime.fromisoformat(expiry.removeprefix("# +expiry-time=")) > datetime.now(UTC)
    assert {
        "nodetally/H100.count=2",
        "nodetally/H100.allocatable=1",
        "nodetally/H100.memory-mib=81559",
        "nodetally/gpu-milli=400",
    } <= set(lines)
    assert not [line for line in lines if line.startswith("nvidia.com/")]


def test_the_daemon_keeps_the_feature_file_and_never_empties_it(host, serve):
    gpu, _ = host.add_nvidia(2)
    (file := host.folder / "features").write_text("the last run's")
    host.nvml.fail("hang", "nvmlInitWithFlags")
    daemon = serve(feature_file=file, deadline="500ms")
    daemon.view()
    assert file.read_text() == "the last run's"

    host.nvml.repair()
    eventually(lambda: "H100.allocatable=2" in file.read_text())
    written = file.stat().st_ino, file.stat().st_mtime_ns
    daemon.after_polls(3)
    assert (file.stat().st_ino, file.stat().st_mtime_ns) == written
    gpu.announce(79)
    eventually(lambda: "H100.allocatable=1" in file.read_text())
    daemon.stop()
    assert "H100.count=2" in file.read_text()


def test_slurm_gets_capacity_by_minor_number(host, cli):
    gpus = host.add_nvidia(3)
    for gpu, minor in zip(gpus, (10, 2, 0), strict=True):
        gpu.set(minor=minor)
    gpus[1].set(remap_failed=1)

    assert cli("export", "slurm", limits__GPU="2.5").stdout.splitlines() == [
        "# For slurm.conf:",
        "# GresTypes=gpu,shard",
        "# NodeName=gpu-17 Gres=gpu:h100:3,shard:h100:25 Features=nvidia,h100",
        *(f"Name=gpu Type=h100 File=/dev/nvidia{n} Flags=nvidia_gpu_env" for n in (0, 2, 10)),
        *(
            f"Name=shard Type=h100 Count={c} File=/dev/nvidia{n}"
            for n, c in ((0, 10), (2, 10), (10, 5))
        ),
    ]
    gpus[1].fail(15)
    assert cli("export", "slurm").exit_code == 3


def test_routes_print_what_commands_do_and_neither_guesses(host, serve, cli):
    host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    formats = {"ray": "shell", "kubernetes": "patch", "slurm": "conf"}
    for name, format in formats.items():
        assert (
            daemon.get(f"/v1/exports/{name}?format={format}").text
            == cli("export", name, "--format", format).stdout
            != ""
        )

    host.nvml.fail(9)
    daemon.until(lambda view: view.state() == "driver_not_loaded")

    for name in ("ray", "slurm"):
        result = cli("export", name)
        assert (result.exit_code, result.stdout, daemon.get(f"/v1/exports/{name}").status_code) == (
            3,
            "",
            503,
        )


def test_excluded_devices_are_taken_back_from_ray_and_kubernetes(host, ray, cli):
    (gaudi,) = FIXTURES["intel-gaudi"].install(host, 1)

    patch = json.loads(cli("export", "kubernetes", "--format=patch", "--exclude", gaudi).stdout)

    assert ray("--exclude", gaudi)[0]["resources"] == {"TPU": 0, "HPU": 0}
    assert patch["status"]["capacity"] == {"nodetally/hpu-milli": "0"}
    assert patch["metadata"]["labels"]["nodetally/Intel-GAUDI2.count"] is None


def test_a_slip_in_the_flags_gives_no_plausible_export(host, serve, cli):
    (gpu,) = host.add_nvidia()
    serve().settled()

    for arguments in (["slurm", "--vendor=amd"], ["ray", "--exclude", gpu.id]):
        result = cli("export", *arguments)
        assert (result.exit_code, result.stdout) == (2, "")


def test_a_failed_driver_is_a_patch_with_zero_and_cannot_tell_is_none(host, serve, cli):
    host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    host.nvml.fail(9)
    daemon.until(lambda view: view.state() == "driver_not_loaded")

    for flags in ([], ["--local"]):
        result = cli("export", "kubernetes", "--format=patch", *flags)
        patch = json.loads(result.stdout)
        assert (result.exit_code, "driver_not_loaded" in result.stderr) == (0, True)
        assert patch["status"]["capacity"] == {"nodetally/gpu-milli": "0"}
        assert patch["metadata"]["labels"]["nodetally/H100.allocatable"] == "0"
    assert "nodetally/H100.allocatable=0" in daemon.get("/v1/exports/kubernetes").text

    cli("pause")
    silent = [cli("export", "kubernetes", f"--format={format}") for format in ("patch", "nfd")]
    cli("resume")
    daemon.stop()
    silent.append(cli("export", "kubernetes", "--format=patch"))
    assert {(result.exit_code, result.stdout) for result in silent} == {(3, "")}


def test_one_vendors_failure_does_not_answer_for_another_that_is_starting(host, serve):
    host.add_nvidia()
    host.add_metax()
    host.mxsml.uninstall()
    host.nvml.fail("hang")
    daemon = serve(deadline="500ms")
    daemon.until(lambda view: view.state("metax") == "no_library")

    response = daemon.get("/v1/exports/kubernetes?format=patch")

    assert (response.status_code, "nvidia starting" in response.text) == (503, True)


def test_a_gres_conf_is_replaced_only_on_success_and_only_if_nothing_is_lost(host, cli):
    (gpu,) = host.add_nvidia()
    export = (
        "export",
        "slurm",
        "--node-name=n[1-4]",
        "--output",
        conf := host.folder / "gres.conf",
    )

    assert [cli(*export).exit_code for _ in range(2)] == [0, 0]

    assert conf.read_text().splitlines()[-1].startswith("NodeName=n[1-4] Name=gpu Type=h100 ")
    for theirs in (
        "AutoDetect=nvml",
        "Name=gpu File=/dev/nvidia0 Cores=0-7",
        "NodeName=n5 Name=gpu",
    ):
        conf.write_text(theirs)
        assert (cli(*export).exit_code, conf.read_text()) == (2, theirs)
    conf.write_text("Name=gpu File=/dev/nvidia0")
    gpu.fail(15)
    assert (cli(*export).exit_code, conf.read_text()) == (3, "Name=gpu File=/dev/nvidia0")
