import pytest
from hypothesis import given
from hypothesis import strategies as st

from nodetally.api import Device, Health
from nodetally.api.node import with_partition
from nodetally.offers.masks import apply_masks


def gpu(id, **more):
    return with_partition(Device(id, "nvidia", "GPU", Health.HEALTHY, True, True, "nvidia", **more))


GPUS = [gpu(str(n), index=n, uuid=f"GPU-a{n}{n}{n}") for n in range(8)]


def offered(mask, devices=GPUS):
    masked = apply_masks(devices, {} if mask is None else {"CUDA_VISIBLE_DEVICES": mask})
    return [device.id for device in masked if device.allocatable]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        (None, "01234567"),
        ("", ""),
        ("-1", ""),
        ("NoDevFiles", ""),
        ("8", ""),
        ("0,2,-1,1", "02"),
        ("0,1,8,2,3", "01"),
        ("0,1,2,3,0", ""),
        ("3, 1,", "13"),
        ("GPU-a333", "3"),
        ("GPU-a5,GPU-a2", "25"),
        ("1,GPU-a,2", "1"),
    ],
)
def test_a_mask_is_read_by_the_runtimes_rules(mask, expected):
    assert "".join(offered(mask)) == expected


@pytest.mark.parametrize(
    ("mask", "expected"), [("MIG-b", "b"), ("MIG-GPU-a0/1/0", "a"), ("0", "ab"), ("1", "")]
)
def test_instances_go_by_their_own_names_or_their_cards(mask, expected):
    parts = [gpu(f"0-mig{n}.0", uuid=f"MIG-{c}", parent="0") for n, c in ((1, "a"), (2, "b"))]
    shown = offered(mask, [*GPUS[:2], *parts])

    assert "".join(part.uuid[-1] for part in parts if part.id in shown) == expected


def test_the_reason_says_where_the_list_ended():
    (reason,) = apply_masks(GPUS, {"CUDA_VISIBLE_DEVICES": "0,9,1"})[1].reasons

    assert "CUDA_VISIBLE_DEVICES=0,9,1 (it ends at 9" in reason.message


@given(
    st.lists(st.tuples(st.sampled_from(GPUS), st.booleans()), unique_by=lambda x: x[0].id),
    st.text(),
)
def test_valid_entries_show_their_devices_and_nothing_after_an_invalid_one_counts(chosen, tail):
    entries = [device.uuid if by_uuid else str(device.index) for device, by_uuid in chosen]

    assert offered(",".join([*entries, "-1", tail])) == sorted(device.id for device, _ in chosen)


@given(st.text("0123456789,-GPUa "))
def test_no_mask_changes_capacity_or_health_and_each_hidden_device_has_a_reason(mask):
    for device in apply_masks(GPUS, {"CUDA_VISIBLE_DEVICES": mask}):
        assert (device.in_capacity, device.health) == (True, Health.HEALTHY)
        assert device.allocatable != device.has_reason("masked")


def shown(probe, environ, product=None):
    cards = [
        Device(str(n), probe, "GPU", Health.HEALTHY, True, True, probe, product=product, index=n)
        for n in range(3)
    ]
    return "".join(device.id for device in apply_masks(cards, environ) if device.allocatable)


@pytest.mark.parametrize(
    ("masks", "expected"),
    [
        ({"CUDA": "1"}, "1"),
        ({"CUDA": ""}, ""),
        ({"CUDA": "GPU-a111"}, ""),
        ({"CUDA": "1", "HIP": "0,2"}, "02"),
        ({"CUDA": "1", "HIP": ""}, ""),
        ({"CUDA": "1", "ROCR": "1,2"}, "2"),
        ({"HIP": "0,0,2"}, "02"),
    ],
)
def test_hip_reads_cudas_variable_while_its_own_is_unset(masks, expected):
    environ = {f"{name}_VISIBLE_DEVICES": mask for name, mask in masks.items()}

    assert shown("amd", environ) == expected


@pytest.mark.parametrize(
    ("model", "hierarchy", "mask", "expected"),
    [
        ("1550", None, "2,3", "1"),
        ("1550", None, "0,1,2", "0"),
        ("1550", None, "1", ""),
        ("1550", "COMBINED", "4,5", "2"),
        ("1550", "FLAT", "0.0,0.1", ""),
        ("1550", "COMPOSITE", "1", "1"),
        ("1550", "COMPOSITE", "0.0,0.1,1.1", "0"),
        ("1550", None, "", "012"),
        ("1100", None, "1", "1"),
        ("1100", "FLAT", "9,2,2,0", "02"),
    ],
)
def test_level_zeros_mask_names_tiles_unless_it_is_told_to_name_cards(
    model, hierarchy, mask, expected
):
    environ = {"ZE_AFFINITY_MASK": mask}
    environ |= {"ZE_FLAT_DEVICE_HIERARCHY": hierarchy} if hierarchy else {}

    assert shown("intel", environ, f"Intel Data Center GPU Max {model}") == expected
