"""A site's own checks."""

import errno
import json
import shutil
import sys

import pytest

from rig.daemon import codes, eventually, exists, never_faulty
from rig.libc import Libc


@pytest.fixture
def site(host):
    """Writes a check's script, and returns the variables under which it is set up."""

    def write(script, **settings):
        (draft := host.folder / "check.draft").write_text(
            f"#!/bin/sh\ncd {host.folder}\n{script}\n"
        )
        draft.chmod(0o755)
        program = draft.replace(host.folder / "check")
        table = {"command": [str(program), "$(touch expanded)"], "interval": "50ms", **settings}
        lines = (f"{key} = {json.dumps(value)}" for key, value in table.items())
        (file := host.folder / "config.toml").write_text("\n".join(["[checks.scratch]", *lines]))
        return {"NODETALLY_CONFIG": str(file)}

    return write


def result(view):
    return view.data["checks"][0]


def test_two_failures_in_a_row_close_the_node_until_the_check_itself_says_otherwise(
    host, serve, cli, site
):
    (gpu,) = host.add_nvidia()
    env = site("echo 'DISK CRITICAL - 1% free | /=99%'; echo more; exit 2")
    daemon = serve(env=env)

    view = daemon.until(lambda view: view.data["health"] == "unhealthy" and view.state() == "ok")
    assert (result(view)["message"], result(view)["streak"] >= 2) == (
        "DISK CRITICAL - 1% free",
        True,
    )
    assert (set(view.allocatable.values()), view.codes(gpu)) == ({0}, ["node_unhealthy"])
    assert daemon.metric("node_health", health="unhealthy") == 1
    check = cli("check")
    assert (check.exit_code, check.stdout.startswith("FAIL: node unhealthy")) == (1, True)
    assert cli("fit").exit_code == 1
    assert "--num-gpus=0" in cli("export", "ray").stdout
    assert "nodetally/gpu-milli=0" in cli("export", "kubernetes").stdout

    daemon.stop()
    site("exit 3")
    daemon = serve(env=env)
    view = daemon.until(lambda view: result(view)["streak"] > 2, lambda view: not view.offered)
    assert codes(view.data) == ["check_critical", "check_unknown"]

    site("echo WARNING; exit 1")
    assert daemon.until(lambda view: view.offered).data["health"] == "degraded"
    site("echo fine")
    daemon.until(lambda view: view.data["reasons"] == [])
    assert not (host.folder / "expanded").exists()


def test_a_check_that_fails_every_other_time_withdraws_nothing(host, serve, site):
    host.add_nvidia()
    daemon = serve(env=site("echo >>runs; exit $(($(wc -l <runs) % 2 * 2))"))
    daemon.settled()

    eventually(lambda: len((host.folder / "runs").read_text()) > 6)

    assert {e["state"] for e in daemon.events() if e["kind"] == "node"} == {"degraded", "healthy"}


def test_a_timeout_ends_all_that_was_started_and_runs_never_overlap(host, serve, site):
    script = """
        for pid in $(cat leaders 2>/dev/null); do [ ! -e /proc/$pid ] || touch overlap; done
        echo $$ >>leaders
        sleep 600 & echo $! >>children
        timeout 600 sh -c 'echo $$ $PPID >>children; exec sleep 600' &
        wait"""
    daemon = serve(env=site(script, timeout="300ms"))

    view = daemon.until(lambda view: result(view)["streak"] >= 3)
    daemon.stop()

    assert (view.data["health"], result(view)["message"]) == ("healthy", "no answer within 0.3s")
    assert not (host.folder / "overlap").exists()
    eventually(lambda: not any(map(exists, (host.folder / "children").read_text().split())))


def test_a_check_that_is_taken_out_of_the_settings_no_longer_holds_the_node(serve, site):
    daemon = serve(env=site("exit 2"))
    daemon.until(lambda view: view.data["health"] == "unhealthy")
    daemon.stop()

    assert serve().settled().data["reasons"] == []


@pytest.mark.parametrize(
    ("script", "status", "line"),
    [
        (r"printf 'a\033[2J\377\r\n'", 0, "ok: a\\x1b[2J\ufffd"),
        ("head -c 3000000 /dev/zero | tr '\\0' x; exit 1", 0, "warning: " + "x" * 300),
        ("echo denied >&2; exit 2", 1, "critical: denied"),
        ("exit 2", 1, "critical: exit status 2"),
        ("echo 'Syntax error in fstab' >&2; exit 2", 1, "critical: Syntax error in fstab"),
        ("echo \"cat: can't open '/x'\" >&2; exit 2", 1, "critical: cat: can't open '/x'"),
        ("echo 'cannot write'; : >/no/such/file", 1, "critical: cannot write"),
        ("exit 127", 3, "unknown: exit status 127"),
        ("kill -9 $$", 3, "unknown: it was ended by signal 9"),
        ("sleep 600 & echo started", 0, "ok: started"),
    ],
)
def test_what_a_run_comes_to(cli, site, script, status, line):
    done = cli("run-checks", env=site(script))

    assert (done.exit_code, done.stdout) == (status, f"scratch: {line}\n")


@pytest.mark.parametrize(
    ("content", "mode", "cause"),
    [
        (None, 0, "there is no"),
        (b"#!/bin/sh\n", 0o644, "is not an executable file"),
        (b"#!/bin/sh\r\nexit 0\r\n", 0o755, r"needs the interpreter '/bin/sh\r'"),
        (b"#!/usr/bin/env python2.4\n", 0o755, "needs the interpreter 'python2.4'"),
        (b"exit 0\n", 0o755, "does not begin with #!"),
    ],
)
def test_a_command_that_cannot_be_run_is_named(host, cli, site, content, mode, cause):
    env = site("")
    (program := host.folder / "check").unlink()
    if content:
        program.write_bytes(content)
        program.chmod(mode)

    for command, status in {"check-config": 2, "doctor": 1}.items():
        done = cli(command, env=env)
        assert (done.exit_code, cause in done.output) == (status, True), done.output
    assert cli("run-checks", env=env).exit_code == 3


@pytest.mark.parametrize(
    ("interpreter", "script"),
    [
        *((name, None) for name in ("dash", "bash", "busybox ash", "perl", "python")),
        *(
            (name, "if true; then\r\n  exit 0\r\nfi\r\n")
            for name in ("dash", "bash", "busybox ash")
        ),
        ("dash", "set -e\r\necho OK\r\n"),
        ("bash", "echo OK\r\nexit 0\r\n"),
        ("busybox ash", "echo OK\r\nexit 0\r\n"),
    ],
)
def test_a_script_that_its_interpreter_cannot_run_is_no_failed_check(
    host, cli, site, interpreter, script
):
    words = [sys.executable] if interpreter == "python" else interpreter.split()
    if not shutil.which(words[0]):
        pytest.skip(f"there is no {words[0]}")
    file = host.folder / "script"
    if script:
        file.write_bytes(script.encode())

    done = cli("run-checks", env=site("", command=[*words, str(file)]))

    assert (done.exit_code, done.stdout.startswith("scratch: unknown: ")) == (3, True), done.stdout


def test_a_shell_that_cannot_fork_withdraws_nothing(host, serve, site):
    host.add_nvidia()
    (libc := Libc(host)).set(fork_errno=errno.EAGAIN)
    variables = [f"{name}={value}" for name, value in libc.env.items()]
    daemon = serve(env=site("", command=["env", *variables, "dash", "-c", "/bin/true; exit 0"]))

    view = daemon.until(lambda view: result(view)["streak"] > 2 and view.offered, never_faulty)

    assert (codes(view.data), "Cannot fork" in result(view)["message"]) == (["check_unknown"], True)
