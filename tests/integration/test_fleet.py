"""Several daemons under one real Prometheus."""

import contextlib
import json

from rig.daemon import Daemon, eventually
from rig.host import GIB, Host
from rig.programs import REPOSITORY, free_port, job, prometheus


def test_fleet_and_every_dashboard_panel_answer_from_a_real_prometheus(tmp_path, cli):
    hosts = {name: Host(tmp_path / name) for name in ("good", "faulty", "broken", "gone", "held")}
    hosts["good"].add_nvidia(4, processes=f"77:{GIB}")[0].set(used=70 * GIB)
    hosts["good"].add_metax(2)
    bad, braked, *_ = hosts["faulty"].add_nvidia(4)
    bad.set(remap_failed=1)
    braked.set(throttle=0x88)
    hosts["held"].add_metax(3)
    hosts["held"].mxsml.set(driver="3.7.0")
    cli("cordon", "--reason", "new fans", env=hosts["held"].environment())
    (unread,) = hosts["broken"].add_nvidia()
    hosts["broken"].nvml.fail(9)
    hosts["gone"].add_nvidia(8)

    with contextlib.ExitStack() as stack:
        daemons = {}
        for name, host in hosts.items():
            more = {"expect__infiniband": 1} if name == "faulty" else {}
            daemons[name] = Daemon(host, node=name, processes=True, interval=1, deadline=20, **more)
            stack.callback(daemons[name].stop)
        never_up = free_port()
        jobs = job(*(daemon.port for daemon in daemons.values()), never_up)
        dcgm = job(daemons["good"].port, name="dcgm", metrics_path="/metrics/dcgm")
        server = stack.enter_context(
            prometheus(tmp_path, jobs, dcgm, rules=[REPOSITORY / "config/rules.yml"])
        )
        server.values("count(nodetally_node_info) == 5")
        server.values('nodetally_device_reason{code="power_brake"}')
        daemons["gone"].stop()
        server.values("count(up == 0) == 2")

        def fleet(*arguments):
            return cli("fleet", "--prometheus", server.url, *arguments)

        answer = json.loads(fleet("--json", "--count=3", "--type=H100", "--memory=40Gi").stdout)
        assert [list(total.values()) for total in answer["totals"]] == [
            ["metax", "MXC500", 5, 2],
            ["nvidia", "H100", 8, 7],
            ["nvidia", None, 1, 0],
        ]
        assert sorted((out["node"], out["device"], *out["reasons"]) for out in answer["out"]) == [
            ("broken", unread.id, "driver_not_loaded"),
            ("faulty", bad.id, "remap_failed"),
            ("held", "all", "cordoned"),
        ]
        assert [(row["node"], row["device"], *row["reasons"]) for row in answer["degraded"]] == [
            ("faulty", "all", "ports_expected"),
            ("faulty", braked.id, "power_brake"),
        ]
        assert {row["version"]: sorted(row["nodes"]) for row in answer["drivers"]} == {
            "3.6.11": ["good"],
            "3.7.0": ["held"],
            "580.65.06": ["faulty", "good"],
        }
        assert "cordoned: new fans" in fleet().stdout
        assert {row["node"]: row["state"] for row in answer["down_or_stale"]} == {
            "gone": "down",
            f"127.0.0.1:{never_up}": "down",
            "broken": "nvidia driver_not_loaded",
        }
        assert sorted(row["node"] for row in answer["fits"]) == ["faulty", "good"]
        too_big = fleet("--count=4", "--memory=40Gi", '--job=x"} or vector(1) #')
        assert (too_big.exit_code, "Nodes that fit: none" in too_big.stdout) == (1, True)

        assert server.values('type:nodetally_allocatable:sum{type="MXC500"}') == [2]
        assert server.values("count(count by (gpu) (DCGM_FI_DEV_GPU_TEMP))") == [6]
        panels = json.loads((REPOSITORY / "config/dashboard.json").read_text())["panels"]
        queries = [target["expr"] for panel in panels for target in panel.get("targets", ())]
        assert len(queries) > 10
        for query in (query.replace("[30m]", "[2s]") for query in queries):
            assert server.values(query.replace("$instance", f"127.0.0.1:{daemons['good'].port}"))


def test_no_server_an_error_and_no_data_are_three_messages(tmp_path, cli):
    with prometheus(tmp_path) as server:
        eventually(lambda: server.query("vector(1)"))
        urls = [f"http://127.0.0.1:{free_port()}", f"{server.url}/wrong", server.url]
        results = [cli("fleet", "--prometheus", url) for url in urls]

    causes = ["cannot be reached", "replied with an error (404)", "has no nodetally series"]
    for result, cause in zip(results, causes, strict=True):
        assert (result.exit_code, result.stdout, cause in result.stderr) == (3, "", True)
