"""`self-test`, on a fake libcuda, and what `doctor` says of CUDA's other needs."""

import json

import pytest

pytestmark = pytest.mark.long


@pytest.fixture
def gpu(host):
    host.install_cuda()
    return host.add_nvidia()[0]


def test_only_idle_devices_are_touched_and_other_vendors_have_no_test(host, cli, gpu):
    busy, split = host.add_nvidia(2)
    busy.set(processes="77:1024")
    (instance,) = split.split({0: "3g.40gb"})
    (other,) = host.add_metax()

    done = cli("self-test")

    assert done.stdout.splitlines() == [
        f"{gpu.id} passed: 64 MiB were written and read back",
        f"{busy.id} could not tell: it is in use",
        f"{split.id}-mig1.0 passed: 64 MiB were written and read back",
        f"{other.id} could not tell: there is no self-test for metax devices yet",
    ]
    assert [scope for _, scope in host.nvml.calls("context")] == [gpu.key, instance.key]
    assert (done.exit_code, cli("self-test", gpu.uuid).exit_code) == (3, 0)


@pytest.mark.parametrize(
    ("fault", "words", "cure"),
    [
        ({"fault.cuCtxCreate_v2": 214}, "CUDA_ERROR_ECC_UNCORRECTABLE (214)", "self-test"),
        ({"stuck_high": 1 << 9}, "wrong data: 1 byte(s)", "clear"),
        ({"fault.cuCtxSynchronize": "wedge"}, "cuCtxSynchronize hung", "reboot"),
    ],
)
def test_the_devices_own_failure_withdraws_it_until_it_is_cured(
    host, cli, show, gpu, fault, words, cure
):
    gpu.set(**fault)

    done = cli("self-test", "--timeout", "5s" if "hung" in words else "1m")

    assert (done.exit_code, words in done.stdout) == (1, True)
    (reason,) = show()[gpu]["reasons"]
    assert (reason["code"], words in reason["message"]) == ("self_test_failed", True)
    gpu.set(**dict.fromkeys(fault))
    if cure == "reboot":
        host.reboot()
    else:
        assert cli(cure, gpu.id).exit_code == 0
    assert show().gpus == (1, 1)


def test_an_instances_failure_passes_to_its_card_when_that_is_split_anew(cli, show, gpu):
    bad, _ = gpu.split({0: "3g.40gb", 1: "3g.40gb"})
    bad.set(stuck_high=1)
    assert (cli("self-test").exit_code, show().gpus) == (1, (1, 2))

    gpu.split({0: "7g.80gb"})

    assert show().gpus == (0, 1)
    assert (cli("self-test").exit_code, show().gpus) == (0, (1, 1))


def test_a_running_daemon_shows_a_failure_as_the_command_ends(serve, cli, gpu):
    daemon = serve(interval="1h", max_age="2h")
    daemon.settled()
    gpu.fail(214, "cuMemcpyDtoH_v2")

    assert cli("self-test").exit_code == 1
    assert daemon.view().codes(gpu) == ["self_test_failed"]


@pytest.mark.parametrize(
    ("function", "fault", "words"),
    [
        ("cuInit", 999, "CUDA_ERROR_UNKNOWN (999): the module nvidia-uvm"),
        ("cuInit", 802, "CUDA_ERROR_SYSTEM_NOT_READY (802): Fabric Manager"),
        ("cuCtxCreate_v2", 46, "CUDA_ERROR_DEVICE_UNAVAILABLE (46): the device is busy"),
        ("cuMemAlloc_v2", 2, "CUDA_ERROR_OUT_OF_MEMORY (2): the device's memory is full"),
        ("cuCtxCreate_v2", "crash", "ended with status -11 in cuCtxCreate_v2"),
        ("cuInit", "wedge", "hung for 2s"),
    ],
)
def test_a_failure_that_is_not_the_devices_withdraws_nothing(
    host, cli, gpu, function, fault, words
):
    host.nvml.fail(fault, function)

    done = cli("self-test", "--timeout", "2s" if fault == "wedge" else "1m")

    assert (done.exit_code, words in done.stdout) == (3, True), done.stdout
    assert list(host.state_dir.glob("selftest-*")) == []


@pytest.mark.parametrize(("fault", "words"), [("crash", "status -11"), (719, "(719)")])
@pytest.mark.parametrize("is_named", [False, True])
def test_a_card_that_aborts_twice_while_another_passes_has_failed(
    host, cli, show, gpu, fault, words, is_named
):
    (good,) = host.add_nvidia()
    gpu.fail(fault, "cuCtxSynchronize")

    done = cli("self-test", *[gpu.id] * is_named)

    assert (done.exit_code, words in done.stdout) == (1, True)
    assert f"twice, while {good.id} passes" in done.stdout
    assert [key for _, key in host.nvml.calls("context")][:3] == [gpu.key, gpu.key, good.key]
    assert (show().codes(gpu), show().codes(good)) == (["self_test_failed"], [])


@pytest.mark.parametrize("neighbour", ["aborts too", "is in use"])
def test_a_card_that_aborts_while_no_other_passes_is_not_withdrawn(host, cli, show, gpu, neighbour):
    (other,) = host.add_nvidia(processes="77:1024" if neighbour == "is in use" else None)
    gpu.fail(719, "cuCtxSynchronize")
    other.fail(719 if neighbour == "aborts too" else None, "cuCtxSynchronize")

    done = cli("self-test")

    assert (done.exit_code, "no other card passes" in done.stdout, show().gpus) == (3, True, (2, 2))


def test_doctor_names_absent_uvm_files_and_a_stopped_fabric_manager(host, cli):
    host.add_nvidia()
    host.write("proc/1/comm", "systemd")

    def levels():
        findings = json.loads(cli("doctor", "--json").stdout)["findings"]
        found = {finding["subject"]: finding["level"] for finding in findings}
        return found["nvidia uvm"], found.get("nvidia fabric")

    assert levels() == ("note", None)
    host.add_function(host.new_address(), 0x10DE, 0x1AF1, 0x068000, "nvidia-nvswitch")
    assert levels() == ("note", "problem")
    for file in ("dev/nvidia-uvm", "dev/nvidia-uvm-tools"):
        host.write(file)
    host.write("proc/900/comm", "nv-fabricmanage")
    assert levels() == ("ok", "ok")
