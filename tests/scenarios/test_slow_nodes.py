"""Slow cards, the baseline and the network, from the fake host to what an operator sees."""

import json
import shutil
import signal
import tomllib

import pytest

from rig.daemon import codes, eventually
from rig.host import GIB, H100, Host
from rig.ports import Port

long = pytest.mark.long
WORKING = dict(load=99, power_mw=630_000, used=GIB)


def test_a_braked_card_of_either_vendor_is_withdrawn_and_returns(host, serve, cli):
    nvidia, good = host.add_nvidia(2)
    (metax,) = host.add_metax()
    daemon = serve(slow_after="500ms")
    daemon.until(lambda view: view.verdict == "fine")

    nvidia.set(throttle=0x88, clock1=86)
    metax.set(throttle=0x100, clock1=400)
    view = daemon.until(lambda view: view.offered == {good.id})

    assert view.codes(nvidia) == view.codes(metax) == ["crippled", "power_brake"]
    assert [reason["effect"] for reason in view[metax]["reasons"]] == ["unhealthy", "degraded"]
    assert "400 of 1600 MHz" in view[metax]["why"]
    assert "86MHz  hardware_slowdown,power_brake" in cli("show").stdout
    assert "86 of 1980 MHz, lowered for: hardware_slowdown" in cli("show", nvidia.id).stdout
    nvidia.set(throttle=0, clock1=1980)
    metax.set(throttle=0, clock1=1600)
    daemon.until(lambda view: view.gpus == (3, 3))


def test_a_job_that_was_slowed_is_found_afterwards(host, serve, cli):
    capped, _ = host.add_nvidia(2, **WORKING)
    host.add_process(7, "0::/system.slice/slurmstepd.scope/job_4711/step_0")
    daemon = serve(slow_after="500ms", processes=True)
    daemon.settled()

    capped.set(
        processes="7:1024", throttle=0x4, clock1=1200, power_mw=349_000, power_limit_mw=350_000
    )
    daemon.until(lambda view: view.codes(capped) == ["slow"])
    assert daemon.metric("device_throttled_seconds_total", device=capped.id, reason="power_cap") > 0
    daemon.stop()

    events = json.loads(cli("events", "--job", "4711", "--json").stdout)["events"]
    assert {"throttled", "power_limit_changed"} <= {event["state"] for event in events}
    assert "Throttled for at least" in cli("events", capped.id, "--job", "4711").stdout
    assert json.loads(cli("events", "--job", "471", "--json").stdout)["events"] == []


@pytest.mark.parametrize("how", [signal.SIGTERM, pytest.param(signal.SIGKILL, marks=long)])
def test_the_history_tells_when_the_daemon_was_down(host, serve, how):
    host.add_nvidia()
    (first := serve(interval="10ms")).settled()
    assert [event for event in first.events(with_downtime=True) if event["kind"] == "daemon"] == []
    first.stop(how)

    daemon = serve(interval="10ms")

    (gap,) = eventually(
        lambda: [event for event in daemon.events(with_downtime=True) if event["kind"] == "daemon"]
    )
    assert (gap["state"], 0 < gap["seconds"] < 60) == ("down", True)


def build(host, count=2):
    values = dict(field91=18, field165=1, vbios="96.00.99", ecc_mode=1, persistence=1)
    return host.add_nvidia(count, **values), [Port(host, f"mlx5_{number}") for number in range(2)]


@pytest.fixture
def baseline(tmp_path, cli, host):
    """Settings with the baseline of a twin appended, as a variable."""
    build(twin := Host(tmp_path / "twin"))
    printed = cli("baseline", env=twin.environment())
    assert printed.stderr == ""
    (file := host.folder / "config.toml").write_text(f'[labels]\nrack = "r1"{printed.stdout}')
    return {"NODETALLY_CONFIG": str(file)}


def on_all(**values):
    return lambda host, gpus, ports: [gpu.set(**values) for gpu in gpus]


MISBUILT = {
    "count: expected 2, found 1": lambda host, gpus, ports: gpus[1].unplug(),
    "found 0; 2 of NVIDIA H200": on_all(name="NVIDIA H200"),
    "memory_mib: expected 81559, found 40960 on": on_all(memory=40 * GIB),
    "expected 580.65.06, found 570.1": lambda host, gpus, ports: host.nvml.set(driver="570.1"),
    "firmware: expected 96.00.99, found 96.00.30": on_all(vbios="96.00.30"),
    "links: expected 18, found 16": on_all(links_down=3),
    "pcie_width: expected 16, found 8": on_all(width=8, max_width=8),
    "pcie_generation: expected 5, found 4": on_all(generation=4, max_generation=4),
    "power_limit_watts: expected 700, found 500": on_all(power_limit_mw=500_000),
    "ecc: expected true, found false": on_all(ecc_mode=0),
    "persistence: expected true, found false": on_all(persistence=0),
    "found 1; mlx5_1/1 is InfiniBand 200 Gb/s": lambda h, g, ports: ports[1].up(
        "200 Gb/sec (4X HDR)"
    ),
    "found 1; mlx5_1/1 is down": lambda host, gpus, ports: ports[1].down(),
}


@long
@pytest.mark.parametrize("words", MISBUILT)
def test_a_misbuilt_node_is_off_its_baseline_from_the_first_poll(host, show, baseline, words):
    MISBUILT[words](host, *build(host))

    view = show(env=baseline)

    (reason,) = view.data["reasons"]
    assert (reason["code"], view.data["health"], view.verdict) == (
        "off_baseline",
        "degraded",
        "fine",
    )
    assert words in reason["message"]


def test_a_twin_has_the_same_baseline_idle_busy_or_split(host, cli, show, baseline):
    gpus, _ = build(host)
    for gpu in gpus:
        gpu.set(generation=1, width=8, serial=gpu.uuid[-8:])
    idle = cli("baseline").stdout
    assert (show(env=baseline).data["reasons"], show().codes(gpus[0])) == ([], [])

    on_all(generation=5, width=16, **WORKING)(host, gpus, [])
    assert cli("baseline").stdout == idle
    assert tomllib.loads(idle)["baseline"]["cards"][H100]["pcie_width"] == 16

    gpus[0].split({0: "3g.40gb"})
    gpus[1].set(links_down=3)
    assert show(env=baseline).data["reasons"] == []


def test_each_line_of_a_baseline_can_be_deleted_and_a_slip_is_named(host, cli, baseline):
    text = (file := host.folder / "config.toml").read_text()
    lines = text.partition("[baseline]\n")[2].splitlines(keepends=True)
    assert len(lines) == 11

    for line in lines:
        file.write_text(text.replace(line, ""))
        assert cli("check-config", env=baseline).exit_code == 0

    file.write_text(text.replace(".links", ".link"))
    assert "unknown setting; did you mean links?" in cli("check-config", env=baseline).stderr


def test_a_baseline_that_cannot_be_read_stands_and_one_that_is_deleted_ends(host, serve, baseline):
    gpus, _ = build(host)
    gpus[0].set(power_limit_mw=500_000)
    daemon = serve(env=baseline)
    daemon.until(lambda view: codes(view.data) == ["off_baseline"])

    host.nvml.fail(18)
    assert codes(daemon.until(lambda view: view.verdict == "faulty").data) == ["off_baseline"]
    daemon.stop()

    assert serve().settled().data["reasons"] == []


def test_a_node_that_cannot_be_read_prints_no_baseline(host, cli):
    host.add_nvidia()
    host.nvml.fail(18)

    done = cli("baseline")

    assert (done.exit_code, done.stdout) == (3, "")


@pytest.mark.parametrize(
    ("down", "flagged"), [((0, 0, 0, 1), 1), ((3, 3, 1, 1), 0)], ids=["a link", "half a board"]
)
def test_v100s_on_a_baseboard_are_compared_with_most_of_their_siblings(host, show, down, flagged):
    gpus = host.add_nvidia(4, name="Tesla V100-SXM2-32GB", capability_major=7, field91=6)
    for gpu, links in zip(gpus, down, strict=True):
        gpu.set(links_down=links)

    assert sum(codes(device) == ["link_down"] for device in show().devices) == flagged


def test_a_lone_h800_and_a_card_behind_a_slower_switch_are_healthy(host, show):
    (gpu,) = host.add_nvidia(name="NVIDIA H800", field91=18, field165=1, links_down=2**10 - 1)
    gpu.set(generation=3, max_generation=4, **WORKING)
    host.write(f"{host.function(gpu.id)}/../max_link_speed", "8.0 GT/s PCIe")

    assert show().codes(gpu) == []


def until_reasons(daemon, *wanted):
    return daemon.until(lambda view: codes(view.data) == [*wanted]).data["reasons"]


def test_error_counters_are_judged_by_their_rise_and_exported(host, serve):
    port = Port(host, "mlx5_0")
    port.set(**{"counters/symbol_error": 60_000, "counters/local_link_integrity_errors": 9})
    daemon = serve()

    def counts(total, **more):
        port.set(**more, **{"counters/symbol_error": total})
        labels = dict(port="mlx5_0/1", counter="symbol_error")
        eventually(lambda: daemon.metric("port_errors_total", **labels) == total)
        return codes(daemon.view().data)

    # Old totals, a trickle, and a reset of the counter.
    assert counts(60_000) == counts(60_100) == counts(0) == []
    assert counts(30) == ["port_errors"]
    assert "mlx5_0/1 has symbol_error over 120 in 1 h" in daemon.view().data["why"]


def test_an_efa_without_carrier_is_down_and_a_roce_port_goes_by_its_state(host, serve):
    efa, roce = Port(host, "rdmap16s27", layer="Unknown"), Port(host, "mlx5_0", layer="Ethernet")
    host.write(f"{host.function(efa.address)}/net/eth1/carrier", 1)
    host.write(f"{host.function(roce.address)}/net/eth2/carrier", 0)
    daemon = serve()
    daemon.until(lambda view: len(view.data["ports"]) == 2)

    host.write(f"{host.function(efa.address)}/net/eth1/carrier", 0)

    (reason,) = until_reasons(daemon, "port_down")
    assert "rdmap16s27/1 is down, no carrier" in reason["message"]


def test_an_adapters_pcie_link_is_held_to_its_slot(host, show):
    def adapter(name, width, speed, slot_width=16, slot_speed=32):
        folder = host.function(Port(host, name).address)
        files = dict(current_link_width=width, max_link_width=16, max_link_speed="32.0 GT/s PCIe")
        files["current_link_speed"] = f"{speed}.0 GT/s PCIe"
        if slot_width:
            files |= {"../max_link_width": slot_width, "../max_link_speed": f"{slot_speed}.0 GT/s"}
        for file, value in files.items():
            host.write(f"{folder}/{file}", value)

    adapter("narrow", 8, 32)
    adapter("slow", 16, 8)
    adapter("in_a_small_slot", 8, 16, slot_width=8, slot_speed=16)
    adapter("in_a_guest", 8, 8, slot_width=None)

    assert [(r["code"], r["message"].partition("(")[2]) for r in show().data["reasons"]] == [
        ("adapter_pcie", "narrow/1 has x8 of x16)"),
        ("adapter_pcie", "slow/1 has generation 3 of 5)"),
    ]


def test_an_adapters_firmware_fails_until_the_driver_recovers_that_one(host, serve, cli):
    host.add_nvidia()
    first, second = (f"mlx5_core {Port(host, f'mlx5_{n}').address}: " for n in range(2))
    host.log(
        f"{first}mlx5_pcie_event:301:(pid 9): Detected insufficient power on the PCIe slot (27W)."
    )
    daemon = serve()
    assert daemon.until(lambda view: view.data["kernel_log"]["state"] == "ok").data["reasons"] == []

    host.log(f"{first}poll_health:792:(pid 0): device's health compromised - reached miss count")
    host.log(
        f"{second}wait_func:1137:(pid 4): NOP(0x80d) timeout. "
        "Will cause a leak of a command resource"
    )
    until_reasons(daemon, "adapter_failed", "adapter_failed")
    assert daemon.settled().verdict == "fine"

    host.log(f"{first}health recovery succeeded")
    (left,) = until_reasons(daemon, "adapter_failed")
    assert left["subject"] in second
    cli("clear", "mlx5_1/1")
    until_reasons(daemon)

    host.log(f"{first}poll_health:762:(pid 0): Fatal error 1 detected")
    until_reasons(daemon, "adapter_failed")
    host.log(f"{first}firmware version: 28.39.1002")
    until_reasons(daemon)
    host.log(f"{first}mlx5_health_try_recover:338:(pid 9): health recovery failed")
    until_reasons(daemon, "adapter_failed")


def test_an_adapter_that_a_pod_has_taken_is_not_down(host, serve, baseline):
    _, ports = build(host)
    host.bind(ports[1].address, "mlx5_core")
    host.write("sys/module/ib_core/parameters/netns_mode", "N")
    daemon = serve(env=baseline)
    daemon.until(lambda view: len(view.data["ports"]) == 2)

    (host.root / "sys/class/infiniband/mlx5_1").rename(host.folder / "in the pod")
    assert daemon.until(lambda view: len(view.data["ports"]) == 1).data["reasons"] == []

    host.write("sys/module/ib_core/parameters/netns_mode", "Y")
    daemon.until(lambda view: {*codes(view.data)} == {"port_down", "off_baseline"})


@pytest.mark.parametrize(("expected", "reasons"), [(2, ["ports_expected"]), (1, [])])
def test_a_roce_port_does_not_make_up_for_an_infiniband_one(host, show, expected, reasons):
    Port(host, "mlx5_0"), Port(host, "mlx5_1", active=False), Port(host, "mlx5_2", layer="Ethernet")

    assert codes(show(expect__infiniband=expected).data) == reasons


@long
@pytest.mark.parametrize(
    ("file", "text"),
    [
        ("proc/{}/comm", "nv-fabricmanage"),
        ("sys/fs/cgroup/system.slice/nvidia-fabricmanager.service/cgroup.procs", "70"),
    ],
    ids=["process", "unit"],
)
def test_fabric_manager_is_missed_only_where_it_ran(host, serve, file, text):
    host.add_nvidia(2, fabric_state=3)
    host.add_process(8)
    daemon = serve()
    daemon.after_polls(3, meanwhile=lambda view: not view.data["reasons"])
    host.write(file.format(70), text)
    daemon.after_polls(20)

    shutil.rmtree((host.root / file.format(70)).parent)
    until_reasons(daemon, "fabric_manager_down")
    daemon.stop()
    daemon = serve()
    assert codes(daemon.after_polls(3).data) == ["fabric_manager_down"]

    host.write(file.format(71), text)
    until_reasons(daemon)


def test_a_counter_that_fails_at_first_is_read_once_it_answers(host, serve):
    host.add_nvidia()
    port = Port(host, "mlx5_0")
    (daemon := serve(interval="10ms")).until(lambda view: view.data["ports"])

    port.set(**{"counters/symbol_error": 3})

    daemon.until(lambda view: view.data["ports"][0]["errors"].get("symbol_error") == 3)
