"""What systemd and an operator see of the service."""

import json
import os
import signal
import socket
import subprocess

from nodetally.api import Node, ProbeStatus, ResourceMap
from nodetally.cli import tables
from nodetally.operations.diagnosis import Observation, diagnose
from nodetally.settings import Settings
from nodetally.sources.host.scanner import simulated_host
from nodetally_probes.api import ProbeState
from rig.daemon import COMMAND, eventually


def test_systemd_hears_ready_despite_a_fault_and_a_watchdog_despite_a_hang(host, serve):
    lost, hung = host.add_nvidia(2)
    lost.fail(15)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{host.folder}"[:100])
        manager.settimeout(30)
        address = "@" + manager.getsockname()[1:].decode()
        daemon = serve(env={"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "400000"}, deadline="60s")

        assert (
            manager.recv(999).decode()
            == f"STATUS=GPU 1/2 (unknown type, H100); FAIL: {lost.id} unhealthy (lost)"
        )
        assert manager.recv(999) == b"READY=1"
        hung.fail("hang")
        assert [manager.recv(999) for _ in range(8)] == [b"WATCHDOG=1"] * 8
        daemon.stop()
        eventually(lambda: manager.recv(999) == b"STOPPING=1")


def test_a_name_cannot_forge_a_log_line_or_steer_a_terminal(host, serve, cli):
    (gpu,) = host.add_nvidia(name="[red]x\x1b[2J\nforged")
    plain, structured = serve(), serve(log_format="json")
    plain.settled()
    structured.settled()

    cli("cordon", gpu.id, "--reason", "a\nforged\x1b[2J")

    structured.until(lambda view: view.codes(gpu) == ["cordoned"])
    for text in (plain.log, cli("show").stdout, cli("doctor").stdout, cli("check").stdout):
        assert "forged" in text
        assert "\x1b" not in text and "\nforged" not in text
    assert "[red]x" in cli("show").stdout
    last = json.loads(structured.log.splitlines()[-1])
    assert (last["subject"], last["codes"], last["level"]) == (gpu.id, ["cordoned"], "info")


def test_doctor_follows_the_chain_from_the_bus_up(host, cli):
    (gpu,) = host.add_nvidia()
    host.bind(gpu.id, "nouveau")
    host.nvml.uninstall()

    result = cli("doctor", "--json", env={"CUDA_VISIBLE_DEVICES": ""})

    findings = {finding["subject"]: finding for finding in json.loads(result.stdout)["findings"]}
    assert result.exit_code == 1
    assert findings["nvidia bus"]["text"] == f"{gpu.id} [10de:2330], driver nouveau"
    assert "no /dev/nvidiactl" in findings["nvidia files"]["text"]
    assert str(host.folder / "lib") in findings["nvidia probe"]["text"]
    assert "CUDA_VISIBLE_DEVICES=''" in findings["nvidia mask"]["text"]
    assert all(finding["next_step"] for finding in findings.values())


def test_doctor_on_a_good_node_and_on_one_without_gpus(host, cli):
    assert "no accelerator is on the PCI bus" in cli("doctor").stdout
    host.add_nvidia(persistence=0)
    host.write("dev/nvidiactl")
    host.write("sys/module/nvidia/version", "580.65.06")

    result = cli("doctor")

    assert result.exit_code == 0
    for fact in (
        "driver nvidia 580.65.06",
        "/dev/nvidiactl -rw",
        "runtime 13.0",
        "persistence mode is off",
    ):
        assert fact in result.stdout


def test_sighup_is_logged_and_ends_nothing_even_during_the_start(host):
    host.add_nvidia()
    os.mkfifo(config := host.folder / "config.toml")
    command = [*COMMAND, "serve", "--listen=127.0.0.1:0", f"--config={config}"]
    with subprocess.Popen(command, env=host.environment(), stderr=subprocess.PIPE) as daemon:
        try:
            # This opens once the daemon is reading its settings.
            with config.open("w"):
                daemon.send_signal(signal.SIGHUP)
            assert any(b"settings are not reloaded" in line for line in daemon.stderr)
            assert any(b"probe nvidia: ok" in line for line in daemon.stderr)
            daemon.send_signal(signal.SIGHUP)
            assert any(b"settings are not reloaded" in line for line in daemon.stderr)
        finally:
            daemon.terminate()
        assert daemon.wait() == 0


def test_a_probes_notes_are_printed_and_are_no_problem(host, capsys):
    note = "SRAM errors need root"
    probe = ProbeStatus("nvidia", ProbeState.OK, "", "", True, notes=(note,))
    node = Node(ResourceMap("node", {}, {}, (), {}), (), (probe,))

    tables.console().print(tables.overview(node))
    findings = diagnose(node, simulated_host(), Settings(host_root=str(host.root)), {})

    assert f"Note: {note}" in capsys.readouterr().out
    assert Observation("note", "nvidia probe", note) in findings
