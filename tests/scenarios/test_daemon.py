"""The daemon's life, and its routes."""

import os
import re
import signal
import socket
import time
from pathlib import Path

import pytest

from rig.daemon import eventually, exists, run


def test_it_listens_before_the_first_poll_ends_and_never_serves_an_empty_map(host, serve):
    host.add_nvidia(2)
    host.nvml.fail("hang", "nvmlInitWithFlags")
    daemon = serve(deadline="60s")

    early = daemon.get("/v1/resources")
    assert (early.status_code, early.headers["content-type"]) == (503, "application/problem+json")
    assert [daemon.get(path).status_code for path in ("/healthz", "/readyz")] == [200, 503]
    eventually(lambda: daemon.get("/metrics").status_code == 200)
    assert daemon.metric("probe_up", probe="nvidia") == 0
    assert daemon.metric("resource_allocatable", resource="GPU") is None

    host.nvml.repair()
    assert daemon.view().gpus == (2, 2)
    assert daemon.get("/readyz").status_code == 200


def test_after_one_deadline_a_slow_vendors_cards_show_as_unknown(host, serve):
    (gpu,), (card,) = host.add_nvidia(), host.add_metax()
    host.nvml.fail("hang", "nvmlInitWithFlags")

    view = serve().until(lambda view: view.offered == {card.id})

    assert (view.gpus, view[gpu]["health"], view.codes(gpu)) == ((1, 2), "unknown", ["starting"])


def test_routes_agree_and_find_a_device_by_any_of_its_names(host, serve):
    (gpu,) = host.add_nvidia(address="0000:cb:00.0")
    daemon = serve()
    view = daemon.settled()

    assert daemon.get("/v1/resources").json() == view.resources
    assert daemon.get("/v1/devices").json()["devices"] == view.devices
    assert [p["name"] for p in daemon.get("/v1/probes").json()["probes"]] == list(view.probes)
    for name in (gpu.id, gpu.uuid, "00000000:CB:00.0"):
        assert daemon.get(f"/v1/devices/{name}").json() == view[gpu]
    for response, status in [
        (daemon.get("/v1/devices/0"), 404),
        (daemon.get("/nowhere"), 404),
        (daemon.http.post("/v1/resources"), 405),
    ]:
        assert response.headers["content-type"] == "application/problem+json"
        assert response.status_code == response.json()["status"] == status
    schemas = daemon.get("/openapi.json").json()["components"]["schemas"]
    assert schemas["Device"]["properties"].keys() == view[gpu].keys()
    assert (
        schemas["Device"]["properties"]["readings"]["properties"].keys()
        == view[gpu]["readings"].keys()
    )


def test_only_vendors_with_hardware_keep_a_process_and_the_daemon_loads_no_library(host, serve):
    host.add_nvidia()
    host.mxsml.install()
    daemon = serve()

    assert daemon.settled().state("metax") == "no_hardware"
    eventually(lambda: len(daemon.workers()) == 1)
    starts = daemon.view().probes["metax"]["worker_starts"]
    assert daemon.after_polls(15).probes["metax"]["worker_starts"] == starts
    assert "libnvidia-ml" not in Path(f"/proc/{daemon.process.pid}/maps").read_text()

    host.add_metax()
    daemon.until(lambda view: view.gpus == (2, 2))


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT])
def test_it_stops_cleanly_and_shuts_the_libraries_down(host, serve, how):
    host.add_nvidia()
    host.add_metax()
    daemon = serve()
    daemon.settled()
    workers = daemon.workers()

    assert daemon.stop(how) == 0

    assert not any(map(exists, workers))
    for library in (host.nvml, host.mxsml):
        assert len(library.calls("shutdown")) == len(library.calls("init")) > 0


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_even_a_hung_worker_does_not_outlive_the_daemon(host, serve, how):
    host.add_nvidia()
    host.nvml.fail("wedge", "nvmlDeviceGetCount_v2")
    daemon = serve(deadline="60s")
    ((worker, _),) = eventually(lambda: host.nvml.calls("init"))

    daemon.stop(how)

    eventually(lambda: not exists(worker))


def test_the_log_tells_of_changes_and_not_of_polls(host, serve):
    (gpu,) = host.add_nvidia()
    host.nvml.set(chatter=1)
    daemon = serve()
    daemon.settled()
    before = daemon.log

    gpu.set(temperature=50)
    assert daemon.after_polls(5).probes["nvidia"]["discarded"] == 0
    assert daemon.log == before

    gpu.set(throttle=0x40)
    daemon.until(lambda view: view[gpu]["health"] == "degraded")
    assert f"device {gpu.id}: degraded (thermal_slowdown)" in daemon.log.removeprefix(before)


def test_a_port_in_use_is_a_wrong_setting(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        result = run(host, "serve", "--listen", address)

    assert result.returncode == 2
    assert f"listen: cannot listen on {address}: Address already in use" in result.stderr
    assert not host.state_dir.exists()


def test_workers_import_nothing_from_the_working_folder(host, serve):
    host.add_nvidia()
    (host.folder / "pynvml.py").write_text("raise SystemExit('the wrong module')")

    assert serve(cwd=host.folder).settled().gpus == (1, 1)


def test_without_keep_open_no_worker_stays_between_polls(host, serve):
    host.add_nvidia()
    daemon = serve(keep_open=False, interval="20s", max_age="60s")

    assert daemon.settled().gpus == (1, 1)
    eventually(lambda: not daemon.workers())
    assert len(host.nvml.calls("shutdown")) == 1


def test_requests_never_reach_the_library(host, serve):
    host.add_nvidia(traced=1)
    daemon = serve(interval="60s", max_age="120s")
    daemon.settled()

    for path in ("/metrics", "/v1/devices", "/v1/resources", "/v1/node") * 5:
        assert daemon.get(path).status_code == 200

    assert len(host.nvml.calls("attach")) == 1


def test_without_sensors_only_inventory_and_health_are_read(host, show):
    (gpu,) = host.add_nvidia()
    gpu.fail("crash", "nvmlDeviceGetUtilizationRates")

    view = show(sensors=False)

    assert (view.gpus, view[gpu]["readings"]["temperature_celsius"]) == ((1, 1), None)


def test_a_sysfs_read_that_blocks_keeps_the_last_facts_and_says_so(host, serve):
    host.add_nvidia()
    daemon = serve()
    daemon.settled()
    os.mkfifo(pipe := host.folder / "pipe")
    pipe.replace(host.root / "proc/meminfo")

    view = daemon.until(lambda view: view.data["warnings"])

    assert "blocks" in view.data["warnings"][0]
    assert (view.capacity["memory"], view.gpus) == (512 * 2**30, (1, 1))
    assert daemon.stop() == 0


def test_the_demo_moves_and_is_marked_in_every_output(host, serve, cli):
    daemon = serve(demo=True)
    first = daemon.settled()
    daemon.until(lambda view: view.devices[0]["readings"] != first.devices[0]["readings"])

    assert {device["vendor"] for device in first.devices} == {"nvidia", "metax"}
    for path in ("/v1/resources", "/v1/devices", "/v1/probes", "/v1/events", "/readyz"):
        assert daemon.get(path).json()["simulated"] is True
    assert daemon.metric("simulated") == 1
    for text in (daemon.log, cli("show").stdout, cli("check").stdout):
        assert "simulated" in text.lower()
    daemon.stop()
    assert cli("check").stdout == "OK: no accelerators\n"


def test_an_idle_daemon_does_not_wake_for_uvicorns_ticks(host, serve):
    daemon = serve(interval="1h", max_age="2h", kernel_log=False)
    daemon.settled()
    status = Path(f"/proc/{daemon.process.pid}/status")

    def sleeps_for_a_second():
        before = re.findall(r"(?m)^voluntary_ctxt_switches.*", status.read_text())
        time.sleep(1)
        return before == re.findall(r"(?m)^voluntary_ctxt_switches.*", status.read_text())

    assert eventually(sleeps_for_a_second)
