"""What the DRA driver decides, given real answers about a fake host."""

import json
import re
from dataclasses import replace

import pytest

from nodetally.api import Health, Node, ProbeState, Reason, wire
from nodetally.schedulers.kubernetes.dra import cdi, claims, rivals, slices
from nodetally.schedulers.kubernetes.dra.gpus import DRIVER, gpus_of, last_known
from nodetally.schedulers.kubernetes.dra.prepared import Prepared
from nodetally.verdicts import judged
from rig.vendors import amd

pytestmark = pytest.mark.long


@pytest.fixture
def look(serve):
    """The answer of a daemon, since `show --json` has no ceilings."""

    def first_answer(**settings):
        daemon = serve(**settings)
        answer = json.dumps(daemon.settled().data).encode()
        daemon.stop()
        return wire.parse(answer, Node)

    return first_answer


def offer(node, shards=1, published=(), held=()):
    names = ({entry["name"] for entry in entries} for entries in (published, held))
    return slices.within_limits(slices.usable(node, published, shards), node, shards, *names)


def ids(entries):
    return [slices.attribute(entry, "id") for entry in entries]


def with_device(node, card, **changes):
    devices = (replace(d, **changes) if d.id == card.id else d for d in node.devices)
    return judged(replace(node, devices=tuple(devices)))


def stale(node, card):
    reasons = (Reason("stale", "not read lately", ""),)
    return with_device(node, card, health=Health.UNKNOWN, allocatable=False, reasons=reasons)


def starting(node):
    probes = tuple(replace(probe, state=ProbeState.STARTING) for probe in node.probes)
    return replace(node, probes=probes, devices=(), ceilings={})


def gpu_of(node, id):
    (gpu,) = (gpu for gpu in gpus_of(node).values() if gpu.device.id == id)
    return gpu


def test_a_name_follows_its_card_to_another_slot(host, look):
    first, second = host.add_nvidia(2)
    before = {slices.attribute(entry, "id"): entry["name"] for entry in offer(look())}
    here, there = first.id, second.id

    first.unplug()
    second.unplug()
    first.plug(there)
    (newcomer,) = host.add_nvidia(address=here)

    after = {slices.attribute(entry, "id"): entry["name"] for entry in offer(look())}
    assert after == {there: before[here], here: newcomer.uuid.lower()}


def test_devices_with_no_uuid_or_an_odd_one_get_valid_names_of_their_own(host, look):
    amd(host, 2, partitions=4)
    twins = host.add_nvidia(2)
    host.add_tpus()
    node = look()
    for twin in twins:
        node = with_device(node, twin, uuid="Ünïcode_" * 12, product="é" * 90, memory_bytes=None)

    entries = offer(node, shards=10)

    assert len({entry["name"] for entry in entries}) == len(entries) == 100
    assert len({slices.attribute(entry, "uuid") for entry in entries}) == 10
    for entry in entries:
        assert re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", entry["name"])
        assert entry["attributes"].keys() == entries[0]["attributes"].keys()
        assert all(len(v.get("string", "").encode()) <= 64 for v in entry["attributes"].values())
    assert len(slices.slice_name("n" * 253)) <= 253


def test_what_cannot_be_told_stays_as_it_was_and_a_fault_beside_it_counts(host, look):
    doubted, dying = host.add_nvidia(2)
    good = look()
    published = offer(good)
    dying.fail(15)
    bad = look()

    assert offer(None, 1, published) == offer(starting(good), 1, published) == published
    assert offer(stale(good, doubted), 1, published) == published
    assert ids(offer(stale(bad, doubted), 1, published)) == [doubted.id]
    assert ids(offer(stale(bad, dying), 1, offer(bad))) == [doubted.id]
    assert offer(None, 10, published) == []
    known = gpus_of(good)
    assert last_known(known, stale(good, doubted)) == last_known(known, starting(good)) == known


def test_a_failed_driver_or_a_cordoned_node_offers_nothing(host, look, cli):
    host.add_nvidia()
    (other,) = host.add_metax()
    published = offer(look())

    host.nvml.uninstall()
    assert ids(offer(look(), 1, published)) == [other.id]
    cli("cordon")
    assert offer(look(), 1, published) == []


def test_a_limit_passes_to_a_spare_gpu_and_stays_there(host, look):
    first, spare = host.add_nvidia(2)
    good = look(limits__GPU="400m")
    assert ids(published := offer(good, 10)) == [first.id] * 4
    assert ids(offer(look(reserved__GPU="500m"), 10)) == [first.id] * 10 + [spare.id] * 5
    assert (slices.rounding(good, 10), offer(good, 1)) == (None, [])
    assert "rounded down to 0" in slices.rounding(good, 1)

    first.fail(15)
    assert ids(published := offer(look(limits__GPU="400m"), 10, published)) == [spare.id] * 4
    assert offer(good, 10, published) == published


def test_a_reservation_is_taken_off_once_while_gpus_cannot_be_told(host, look):
    first, second, spare = host.add_nvidia(3)
    good = look(reserved__GPU="1")
    assert ids(published := offer(good)) == [first.id, second.id]
    silent = stale(stale(stale(good, first), second), spare)
    second.fail(15)
    bad = look(reserved__GPU="1")

    assert offer(stale(good, spare), 1, published) == offer(silent, 1, published) == published
    assert ids(offer(stale(bad, spare), 1, published)) == ids(offer(bad)) == [first.id]


def test_a_limit_stays_with_the_gpu_that_is_at_work(host, look):
    host.add_nvidia(2)
    repaired, stand_in = ([entry] for entry in offer(look()))
    node = look(limits__GPU="1")

    assert offer(node, 1, stand_in, held=repaired + stand_in) == stand_in
    assert offer(node, 1, repaired, held=stand_in) == stand_in
    assert offer(node, 1, stand_in, held=repaired) == repaired


def test_the_largest_number_of_shards_fits_and_one_more_does_not(host, look):
    host.add_nvidia(3)[0].fail(15)
    node = look()

    for limit, most in ((3, 42), (2, 64), (0.4, 322)):
        limited = replace(node, ceilings={"GPU": limit})
        assert slices.overflow(limited, most) is None
        assert f"at most --shards {most} fits" in slices.overflow(limited, most + 1)
    assert len(offer(node, 100)) == slices.MOST_DEVICES


@pytest.mark.parametrize(
    ("name", "vendor"),
    [
        ("nvidia.com/gpu.shared", "nvidia"),
        ("nvidia.com/mig-1g.10gb", "nvidia"),
        ("amd.com/gpu", "amd"),
        ("amd.com/cpx_nps4", "amd"),
        ("metax-tech.com/sgpu", "metax"),
        ("nvidia.com/mlnxnics", None),
        ("amd.com/nic", None),
        ("nodetally/gpu-milli", None),
    ],
)
def test_a_device_plugin_is_a_rival_only_if_it_offers_gpus(name, vendor):
    node = {"status": {"capacity": {name: "2"}, "allocatable": {name: "0"}}}

    assert list(rivals.taken(node, ())) == [("vendor", vendor)] * bool(vendor)


def test_a_rival_that_is_out_of_sight_gets_time_to_come_back():
    theirs = [{"spec": {"driver": "gpu.amd.com", "devices": [{"name": "gpu-0"}]}}]
    found, memory = rivals.taken({}, theirs), rivals.Rivals()

    assert [memory.next(*look) for look in ((found, 0), ({}, 10), ({}, 20))] == [found, found, {}]
    memory.next(found, 100)
    memory.kubelet_started_at = 105
    assert [memory.next({}, now) for now in (180, 200)] == [found, {}]


def test_whole_gpus_may_be_many_and_a_share_must_be_one(host, look, cli):
    first, _ = host.add_nvidia(2)
    node = look()
    a0, a1, b0, b1 = (entry["name"] for entry in offer(node, 2))

    def granted(*pairs, node=node, **more):
        results = [
            {"driver": DRIVER, "pool": "n", "request": request, "device": name, **more}
            for request, name in pairs
        ]
        results.append({"driver": "nic.example.com", "pool": "n", "request": "x", "device": "eth"})
        claim = {"status": {"allocation": {"devices": {"results": results}}}}
        return [grant.request for grant in claims.grants(claim, "n", gpus_of(node), 2)]

    assert granted(*(("r", name) for name in (a0, a1, b0, b1))) == ["r"] * 4
    assert granted(("r/large", a0), ("s", b0)) == ["r", "s"]
    assert granted(("r", a0), ("r", b0), adminAccess=True)
    first.set(compute_mode=3)
    exclusive = look()
    assert granted(("r", a0), ("r", a1), node=exclusive)
    assert [slices.attribute(entry, "shareable") for entry in offer(exclusive)] == [False, True]
    cli("cordon", first.id, "--reason=new fan")
    for why, pairs, options in (
        ("split over 2 GPUs", [("r", a0), ("r", a1), ("r", b0)], {}),
        ("has no device", [("r", a0)], {"pool": "other"}),
        ("no device of", [], {}),
        ("cannot be shared", [("r", a0)], {"node": exclusive}),
        ("new fan", [("r", a0)], {"node": look()}),
        ("cannot tell", [("r", a0)], {"node": stale(node, first)}),
    ):
        with pytest.raises(claims.ClaimError, match=why):
            granted(*pairs, **options)


def write_cdi(host, path, kind, **devices):
    edits = ({"deviceNodes": [{"path": f"/dev/{f}"} for f in files]} for files in devices.values())
    listed = [{"name": name, "containerEdits": e} for name, e in zip(devices, edits, strict=True)]
    spec = {"cdiVersion": "0.5.0", "kind": kind, "devices": listed}
    host.write(path, json.dumps(spec, indent="\t"))


def access(host, node, id):
    gpu = gpu_of(node, id)
    files = {file for device in node.devices for file in device.device_files}
    catalogue = cdi.read_catalogue(host.root, {gpu.containers.cdi_kind})
    found = cdi.access(gpu, files, catalogue, host.root)
    return found.vendor_id or {each["path"] for each in found.edits["deviceNodes"]}


def test_a_vendors_cdi_device_is_used_only_if_it_holds_that_gpu_alone(host, look):
    first, second = host.add_nvidia(2)
    node = look()
    host.write("dev/nvidia0")
    host.write("etc/cdi/broken.yaml", "kind: nvidia.com/gpu\ndevices: [{")
    host.write("etc/cdi/odd.yaml", "cdiVersion: 0.5.0\nkind: nvidia.com/gpu\ndevices: [no]")
    # Written before a restart at which the two changed numbers.
    swapped = {first.uuid: ["nvidia1"], "both": ["nvidia0", "nvidia1"], "all": ["nvidia0"]}
    write_cdi(host, "etc/cdi/nvidia.json", "nvidia.com/gpu", **swapped)
    assert access(host, node, first.id) == {"/dev/nvidia0"}

    current = {"0": ["nvidia0"], first.uuid: ["nvidia0"], "1": ["nvidia1"]}
    write_cdi(host, "run/cdi/nvidia.json", "nvidia.com/gpu", **current)
    assert access(host, node, first.id) == f"nvidia.com/gpu={first.uuid}"
    assert access(host, node, second.id) == "nvidia.com/gpu=1"


def test_amd_and_metax_gpus_come_with_the_files_that_their_runtimes_need(host, look):
    first, second = amd(host, 2)
    c500, nameless = host.add_metax(2)
    host.write(f"{host.function(c500.id)}/drm/renderD140/dev")
    host.link(f"dev/dri/by-path/pci-{c500.id}-card", "../card5")
    for name in ("kfd", "mxcd"):
        host.write(f"dev/{name}")
    write_cdi(host, "run/cdi/amd.json", "amd.com/gpu", **{"0": ["dri/renderD129", "kfd"]})
    node = look()

    assert access(host, node, first) == {"/dev/dri/renderD128", "/dev/kfd"}
    assert access(host, node, second) == "amd.com/gpu=0"
    assert access(host, node, c500.id) == {"/dev/dri/renderD140", "/dev/dri/card5", "/dev/mxcd"}
    with pytest.raises(claims.ClaimError, match="device file is unknown"):
        access(host, node, nameless.id)
    write_cdi(host, "run/cdi/metax.json", "metax-tech.com/gpu", **{nameless.uuid: ["other"]})
    assert access(host, node, nameless.id) == f"metax-tech.com/gpu={nameless.uuid}"


def test_shards_need_dra(cli):
    result = cli("kubernetes", "--shards=10")

    assert (result.exit_code, "--shards needs --dra" in result.stderr) == (2, True)


def test_a_claims_file_that_cannot_be_read_is_not_taken_for_one_that_holds_nothing(tmp_path):
    prepared = Prepared(tmp_path)
    prepared.write("damaged", {})
    assert prepared.held() == prepared.read("absent") == []

    (tmp_path / cdi.RUNTIME_FOLDER / f"{DRIVER}-unreadable.json").mkdir()

    with pytest.raises(OSError, match="unreadable"):
        prepared.held()
