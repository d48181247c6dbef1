import pytest

SLICE = {
    "TPU_ACCELERATOR_TYPE": "v6e-16",
    "TPU_NAME": "pod-a",
    "TPU_WORKER_ID": "0",
    "TPU_TOPOLOGY": "4x4",
}


@pytest.mark.parametrize(
    ("device", "options", "expected"),
    [
        (0x0027, {"subsystem_device": "0x004e", "driver": "tpu_v2"}, "TPU-V2"),
        (0x0027, {"subsystem_device": "0x004f", "driver": "tpu_v3"}, "TPU-V3"),
        (0x005E, {"driver": "tpu_v4"}, "TPU-V4"),
        (0x0056, {"driver": "tpu_v4_lite"}, "TPU-V4LITE"),
        (0x0063, {}, "TPU-V5LITEPOD"),
        (0x0062, {}, "TPU-V5P"),
        (0x006F, {}, "TPU-V6E"),
        (0x0076, {"functions": 2}, "TPU-V7X"),
    ],
)
def test_each_generation_is_known_by_its_pci_id_alone(host, show, device, options, expected):
    host.add_tpus(4, device, **options)

    view = show()

    assert (view.allocatable["TPU"], view.capacity["TPU"]) == (4, 4)
    assert view.capacity[f"accelerator_type:{expected}"] == 1
    assert "GPU" not in view.capacity


@pytest.mark.parametrize("node", ["dev/accel/accel0", "dev/accel0"])
@pytest.mark.parametrize("env", [{}, SLICE], ids=["plain", "variables"])
def test_an_rtx_5090_is_not_a_tpu(host, show, node, env):
    host.add_nvidia(name="NVIDIA GeForce RTX 5090", kind=0x030000)
    host.write(node)

    view = show(env=env)

    assert view.capacity == {
        "CPU": 64,
        "memory": 512 * 2**30,
        "GPU": 1,
        "accelerator_type:GeForce-RTX-5090": 1,
    }
    assert not [key for key in view.labels if "tpu" in key]


def test_other_devices_on_vfio_are_not_tpus(host, show):
    host.add_function("0000:03:00.0", 0x15B3, 0xC2D5, 0x080100, "vfio-pci")
    host.add_function("0000:00:03.0", 0x1AE0, 0x0042, 0x020000, "vfio-pci")
    host.write("dev/vfio/96")

    assert show().devices == []


@pytest.mark.parametrize(("worker", "head"), [("0", 1), ("1", None)])
def test_variables_add_the_slices_labels_and_resources(host, show, worker, head):
    host.add_tpus()

    view = show(env=SLICE | {"TPU_WORKER_ID": worker})

    assert {key: value for key, value in view.labels.items() if "/tpu-" in key} == {
        "ray.io/tpu-pod-type": "v6e-16",
        "ray.io/tpu-slice-name": "pod-a",
        "ray.io/tpu-topology": "4x4",
        "ray.io/tpu-worker-id": worker,
    }
    assert (view.capacity["pod-a"], view.capacity.get("TPU-v6e-16-head")) == (1, head)


def test_in_a_sandbox_nodes_count_only_on_the_variables_word(host, show):
    host.remove_bus()
    for name in ("accel0", "accel1", "accel/accel0", "accel7", "accel_control"):
        host.write(f"dev/{name}")
    host.write("sys/class/accel/accel7/device/vendor", "0x8086")

    assert "TPU" not in show().capacity
    view = show(env={"TPU_ACCELERATOR_TYPE": "v4-8"})
    assert (view.allocatable["TPU"], view.capacity["accelerator_type:TPU-V4"]) == (2, 1)


def test_a_tpu_needs_a_driver_that_says_it_is_alive(host, show):
    unbound, dead, *good = host.add_tpus(4, 0x005E, driver="tpu_v4")
    host.bind(unbound, None)
    host.link("sys/class/accel/accel1/device", f"../../../{dead}")
    host.write("sys/class/accel/accel1/status", "DEAD")

    view = show()

    assert (view.offered, view.capacity["TPU"]) == (set(good), 4)
    assert (view.codes(unbound), view.codes(dead)) == (["driver_not_bound"], ["unavailable"])
