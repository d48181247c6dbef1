"""Good evidence ends a fault with no person. Beside each case stands one that proves nothing."""

import json

import pytest

from rig.host import GIB

LINK_FATAL = "NETIR_LINK_DOWN  Link-Fatal XC0 i0 Link 08 (0x004505c6 0x00000000)"
TO_RESET = "GPU recovery action changed from 0x0 (None) to 0x1 (GPU Reset Required)"


def xid(gpu, number, text="it went wrong"):
    return f"NVRM: Xid (PCI:{gpu.id[:-2]}): {number}, {text}"


@pytest.fixture
def daemon(host, serve):
    """Starts a daemon, and waits until it follows the kernel log."""
    host.log("Linux version 6.12.0")

    def start():
        (started := serve()).until(lambda view: view.data["kernel_log"]["state"] == "ok")
        started.after_polls(0)
        return started

    return start


def test_an_xid_ends_when_the_driver_no_longer_asks_for_a_reset(host, daemon):
    reset, never_asked, unanswered, draining = gpus = host.add_nvidia(4)
    first = daemon()
    for gpu in gpus:
        gpu.set(field230=0 if gpu is never_asked else 1).announce(119)
    first.until(lambda view: sum(len(view.codes(gpu)) for gpu in gpus) == 7)
    first.after_polls(1)
    first.stop()

    reset.set(field230=0)
    unanswered.set(field230=0, code230=999)
    draining.set(field230=3)

    second = daemon()
    second.until(lambda view: view.offered)
    view = second.after_polls(5)
    assert (view.offered, view.codes(reset)) == ({reset.id}, [])
    assert all("xid_119" in view.codes(gpu) for gpu in gpus[1:])
    # The request of last time says nothing about a new Xid.
    reset.announce(119)
    second.until(lambda view: not view.offered)
    assert second.after_polls(5).codes(reset) == ["xid_119"]


def test_a_request_that_only_the_log_has_kept_counts_too(host, daemon):
    reset, failed_again, repeated = gpus = host.add_nvidia(3)
    daemon().stop()
    # The daemon has watched this machine for long, so the lines below are not from before its time.
    state = json.loads((file := host.state_dir / "state.json").read_text())
    file.write_text(json.dumps(state | {"first_ran": "2001-01-01T00:00:00.000Z"}))
    for gpu in gpus:
        host.log(xid(gpu, 119), xid(gpu, 154, TO_RESET), ago=30)
    host.log(xid(failed_again, 95), xid(repeated, 119), ago=5)

    view = daemon().after_polls(2)

    assert list(map(view.codes, gpus)) == [[], ["xid_95"], ["xid_119"]]
    assert view.offered == {reset.id}


def test_a_failed_initialisation_ends_with_a_good_read_after_its_line(host, daemon):
    passing, dead = host.add_nvidia(2)
    running = daemon()
    dead.fail(15)
    running.until(lambda view: view.codes(dead) == ["lost"])

    host.log(
        *(f"NVRM: GPU {g.id}: RmInitAdapter failed! (0x62:0x51:1941)" for g in (passing, dead))
    )

    running.until(lambda view: "init_failed" in view.codes(dead))
    view = running.after_polls(5)
    assert (view.offered, view.codes(dead)) == ({passing.id}, ["lost", "init_failed"])
    assert ["init_failed"] in [e["codes"] for e in running.events() if e["subject"] == passing.id]


def test_a_link_fault_ends_when_links_that_were_down_are_up_and_no_recovery_is_asked(host, daemon):
    back, half_back, never_down, asked, sound = gpus = host.add_nvidia(5, field91=18, field165=1)
    running = daemon()
    for gpu in (back, half_back, asked):
        gpu.set(links_down=0b1111)
    host.log(*(xid(gpu, 149, LINK_FATAL) for gpu in gpus[:4]))
    running.until(lambda view: sum(len(view.codes(gpu)) for gpu in gpus) == 7)
    running.after_polls(1)

    back.set(links_down=0)
    half_back.set(links_down=0b11)
    asked.set(links_down=0, field230=1)

    running.until(lambda view: back.id in view.offered)
    view = running.after_polls(5)
    assert (view.offered, view.codes(back)) == ({back.id, sound.id}, [])
    assert all("xid_149" in view.codes(gpu) for gpu in (half_back, never_down, asked))


def test_links_that_a_model_leaves_unused_do_not_keep_a_link_fault(host, daemon):
    back, never_down = host.add_nvidia(2, field91=18, field165=1, links_down=0b11)
    running = daemon()
    back.set(links_down=0b111111)
    host.log(*(xid(gpu, 149, LINK_FATAL) for gpu in (back, never_down)))
    running.until(lambda view: not view.offered and "link_down" in view.codes(back))
    running.after_polls(1)

    back.set(links_down=0b11)

    running.until(lambda view: view.offered)
    assert running.after_polls(3).offered == {back.id}


def test_unrepairable_memory_withdraws_only_beside_a_memory_error(host, serve):
    flag_alone, with_errors = host.add_nvidia(2, unrepairable=1)
    with_errors.set(ecc_uncorrected=1)
    (remapped,) = host.add_nvidia(unrepairable=1, remap_uncorrected=2)
    first = serve()
    view = first.settled()
    assert (view.offered, view[flag_alone]["health"]) == ({flag_alone.id}, "degraded")
    assert view.codes(remapped) == ["memory_unrepairable"]
    first.stop()

    # A reboot resets the count of errors, and repairs nothing.
    host.reboot()
    with_errors.set(ecc_uncorrected=0)

    assert serve().after_polls(2).offered == {flag_alone.id}


def test_xids_cost_what_the_catalogue_says(host, daemon):
    silent, passing, fatal = (32, 69, 106, 137, 63, 92, 109), (8, 54, 74, 94, 167), (62, 151)
    gpus = dict(zip((*silent, *passing, *fatal), host.add_nvidia(14), strict=True))
    running = daemon()

    host.log(*(xid(gpu, number) for number, gpu in gpus.items()))

    view = running.until(lambda view: all(view[gpu]["event_counts"] for gpu in gpus.values()))
    events = [event for event in running.events() if event["kind"] == "device"]
    cost = {event["subject"]: event["state"] for event in reversed(events)}
    assert [cost.get(gpu.id) for gpu in gpus.values()] == [
        *[None] * len(silent),
        *["degraded"] * len(passing),
        *["unhealthy"] * len(fatal),
    ]
    assert all(view[gpus[number]]["reasons"] == [] for number in silent)


def test_the_fabric_withdraws_only_where_cuda_is_known_to_fail(host, show):
    (left_out,) = host.add_nvidia(fabric_state=3, fabric_status=3)
    (refused,) = host.add_nvidia(fabric_state=3, fabric_status=999)
    split, whole = host.add_nvidia(2, fabric_state=2)
    split.split({0: "1g.10gb"})

    view = show()

    assert view.offered == {left_out.id, f"{split.id}-mig1.0"}
    assert {view.codes(id)[0] for id in view.offered} == {"fabric_degraded"}
    assert view.codes(refused) == view.codes(whole) == ["fabric_not_ready"]


# What each branch's nvidia-ml-py lacks of the calls that we make, and its first unknown field.
_BEFORE_565 = "GetRepairStatus GetTemperatureV GetUnrepairableMemoryFlag_v1"
_BEFORE_550 = f"{_BEFORE_565} GetC2cModeInfoV GetGpuFabricInfoV GetSramEccErrorStatus"
_BEFORE_510 = (
    f"{_BEFORE_550} GetMemoryInfo_v2 GetGpuFabricInfo GetModuleId GetCurrentClocksEventReasons "
    "GetComputeRunningProcesses_v3 GetGraphicsRunningProcesses_v3 GetMPSComputeRunningProcesses_v3"
)
DRIVERS = {"470": (_BEFORE_510, 161), "535": (_BEFORE_550, 197), "550": (_BEFORE_565, 200)}
GRACE = dict(
    name="NVIDIA GH200 480GB", c2c=1, width=1, generation=1, field91=18, links_down=2**18 - 1
)
# A card's state, and the reasons that it must have under every driver.
CARDS = [
    ({}, []),
    ({"field91": 18, "field165": 1, "load": 99, "used": 70 * GIB, "processes": "7:1"}, []),
    ({"virtualization": 2, "licensed": 1, "memory": 16 * GIB, "reserved": 2 * GIB}, []),
    (GRACE | {"load": 99, "processes": "7:1"}, []),
    (GRACE | {"used": 40 * GIB}, []),
    ({"width": 1}, ["pcie_narrow"]),
    ({"remap_failed": 1}, ["remap_failed"]),
    ({"ecc_uncorrected": 1}, ["ecc_uncorrected"]),
    ({"throttle": 0x88}, ["power_brake"]),
    ({"compute_mode": 2}, ["compute_prohibited"]),
    ({"field91": 18, "field165": 1, "links_down": 1}, ["link_down"]),
]


def install(host, driver, states):
    functions, fields = DRIVERS[driver]
    # NVML's codes for a function that is not found, and for a field that is not supported.
    lacking = {f"fault.nvmlDevice{name}": 13 for name in functions.split()}
    lacking |= {f"code{id}": 3 for id in (165, 185, 190, 230) if id >= fields}
    host.nvml.set(driver=f"{driver}.1")
    return [host.add_nvidia(**state | lacking)[0] for state in states]


@pytest.mark.parametrize("driver", DRIVERS)
def test_no_judgement_turns_wrong_for_a_query_that_an_older_driver_lacks(host, show, driver):
    *gpus, leaking = install(host, driver, [*(state for state, _ in CARDS), {"used": 40 * GIB}])

    view = show()

    assert [view.codes(gpu) for gpu in gpus] == [codes for _, codes in CARDS]
    assert [d["id"] for d in view.devices if d["occupancy"] == "leftover"] == [leaking.id]
    assert view.probes["nvidia"]["discarded"] == 0


def test_an_old_xid_stays_where_the_driver_gives_no_evidence_and_its_remedy_says_so(host, daemon):
    old, new = install(host, "535", [{}, {}])
    host.log(xid(old, 119), ago=30)
    running = daemon()

    host.log(xid(new, 119))

    running.until(lambda view: view.codes(new))
    view = running.after_polls(3)
    assert [bool(view[gpu]["reasons"][0]["commands"]) for gpu in (old, new)] == [False, True]
    remedies = [view[gpu]["reasons"][0]["remedy"] for gpu in (old, new)]
    assert (view.offered, ["line is old" in remedy for remedy in remedies]) == (
        set(),
        [True, False],
    )
