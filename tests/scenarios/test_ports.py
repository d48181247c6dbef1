"""InfiniBand and RoCE ports."""

import os
import shutil

from rig.daemon import codes
from rig.ports import Port


def reasons(view):
    return [(reason["code"], reason["subject"]) for reason in view.data["reasons"]]


def with_ports(daemon):
    return daemon.until(lambda view: view.data["ports"])


def test_a_port_that_was_active_and_is_down_degrades_the_node_across_a_restart(host, serve, cli):
    host.add_nvidia()
    port = Port(host, "mlx5_0")
    Port(host, "mlx5_1", active=False, layer="Ethernet")
    virtual = Port(host, "mlx5_2", virtual=True)
    host.write(f"{host.function(Port(host, 'mlx5_3').address)}/sfnum", 7)
    daemon = serve()
    view = with_ports(daemon)
    assert [(p["id"], p["state"], p["rate_bits_per_second"]) for p in view.data["ports"]] == [
        ("mlx5_0/1", "active", 400 * 10**9),
        ("mlx5_1/1", "down", None),
    ]
    assert (view.data["health"], reasons(view)) == ("healthy", [])

    virtual.down()
    port.down()
    daemon.until(lambda view: reasons(view) == [("port_down", "mlx5_0/1")])
    daemon.stop()
    daemon = serve()

    view = daemon.settled()
    assert (view.data["health"], view.gpus) == ("degraded", (1, 1))
    assert daemon.metric("node_reason", code="port_down", subject="mlx5_0/1") == 1
    assert daemon.metric("port_active", port="mlx5_0/1") == 0
    check = cli("check")
    assert (check.exit_code, "mlx5_0/1 is down, polling" in check.stdout) == (0, True)
    assert "port_down: the node" in cli("show").stdout
    assert "the node is degraded" in cli("export", "ray").stderr
    assert next(e["codes"] for e in daemon.events() if e["kind"] == "node") == ["port_down"]
    port.up()
    daemon.until(lambda view: view.data["health"] == "healthy")


def test_a_port_that_is_slower_or_gone_until_an_operator_accepts_it(host, serve, cli):
    slow, gone = Port(host, "mlx5_0"), Port(host, "mlx5_1")
    daemon = serve()
    with_ports(daemon)

    slow.up("200 Gb/sec (2X NDR)")
    (host.root / gone.folder).parents[1].rename(host.folder / "removed")
    expected = {("port_slow", "mlx5_0/1"), ("port_down", "mlx5_1/1")}
    daemon.until(lambda view: set(reasons(view)) == expected)

    assert cli("clear").exit_code == 0
    assert reasons(daemon.view()) == []


def test_flaps_between_two_polls_are_counted_and_three_degrade(host, serve):
    port = Port(host, "mlx5_0")
    port.set(**{"counters/link_downed": 9})
    daemon = serve()
    assert with_ports(daemon).data["ports"][0]["flaps"] == 0

    port.set(**{"counters/link_downed": 11})
    assert reasons(daemon.until(lambda view: view.data["ports"][0]["flaps"] == 2)) == []
    port.set(**{"counters/link_downed": 12})

    assert codes(daemon.until(reasons).data) == ["port_flapping"]
    daemon.stop()
    assert codes(with_ports(serve()).data) == ["port_flapping"]


def test_a_port_that_was_down_from_the_start_counts_only_if_it_is_expected(host, show):
    Port(host, "mlx5_0")
    Port(host, "mlx5_1", active=False)

    assert reasons(show()) == reasons(show(expect__infiniband=1)) == []
    (reason,) = show(expect__infiniband=2).data["reasons"]
    assert "1 of 2; never active: mlx5_1/1" in reason["message"]


def test_a_reboot_an_exclusion_and_a_renamed_adapter_raise_nothing(host, serve, show):
    unplugged, excluded, renamed = (Port(host, f"mlx5_{number}") for number in range(3))
    daemon = serve()
    daemon.saved(lambda state: len(state["ports"]) == 3)
    daemon.stop()
    adapter = (host.root / renamed.folder).parents[1]
    shutil.move(adapter, adapter.with_name("ibp26s0"))
    excluded.down()

    assert reasons(show("--local", exclude=excluded.address)) == []
    unplugged.down()
    assert len(reasons(show("--local"))) == 2
    host.reboot()
    assert reasons(show("--local")) == []


def test_a_scan_that_blocks_from_the_start_says_so_until_it_ends(host, serve):
    port = Port(host, "mlx5_0")
    os.mkfifo(pipe := host.folder / "pipe")
    pipe.replace(state := host.root / port.folder / "state")
    daemon = serve(expect__infiniband=8)

    (warning,) = daemon.until(lambda view: view.data["warnings"]).data["warnings"]

    assert warning.endswith("sys/class/infiniband blocks")
    up = {s.labels["source"]: s.value for s in daemon.samples() if s.name == "nodetally_source_up"}
    assert (up.pop("network ports"), up["host scan"], {*up.values()}) == (0, 1, {1})
    with state.open("w") as blocked:
        port.up()
        blocked.write("4: ACTIVE\n")
    view = daemon.until(lambda view: not view.data["warnings"])
    assert reasons(view) == [("ports_expected", None)]
    assert daemon.metric("source_up", source="network ports") == 1


def test_clearing_a_port_forgets_nothing_else_and_a_bare_clear_lists_what_it_drops(
    host, serve, cli
):
    (gpu,) = host.add_nvidia()
    down, gone, other = (Port(host, f"mlx5_{number}") for number in range(3))
    daemon = serve()
    with_ports(daemon)
    daemon.settled()
    gpu.announce(95)
    down.down()
    other.down()
    (host.root / gone.folder).parents[1].rename(host.folder / "removed")
    view = daemon.until(lambda view: len(reasons(view)) == 3 and view.codes(gpu))
    assert all(f"`nodetally clear {r['subject']}`" in r["remedy"] for r in view.data["reasons"])

    assert [cli("clear", port).exit_code for port in ("mlx5_0/1", "mlx5_1/1")] == [0, 0]

    view = daemon.after_polls(2)
    assert (reasons(view), view.codes(gpu)) == ([("port_down", "mlx5_2/1")], ["xid_95"])
    assert [e["message"] for e in daemon.events() if e["state"] == "cleared"] == [
        "port mlx5_0/1",
        "port mlx5_1/1",
    ]
    mistyped = cli("clear", "mlx5_2/2")
    assert (mistyped.exit_code, "did you mean mlx5_2/1?" in mistyped.stderr) == (2, True)
    daemon.stop()
    told = cli("clear").stderr
    assert f"dropped from {gpu.id}: xid_95" in told
    assert "dropped from mlx5_2/1: port_down" in told
    assert "nothing was dropped" in cli("clear").stderr


def test_the_ports_of_an_old_scan_are_not_shown_and_their_faults_stand(host, serve):
    port = Port(host, "mlx5_0")
    daemon = serve()
    with_ports(daemon)
    port.down()
    daemon.until(reasons)

    os.mkfifo(pipe := host.folder / "pipe")
    pipe.replace(host.root / port.folder / "state")

    view = daemon.until(lambda view: view.data["warnings"])
    assert (view.data["ports"], reasons(view)) == ([], [("port_down", "mlx5_0/1")])
    assert view.data["sources"]["network ports"]["last_answer"]
