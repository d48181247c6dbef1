import contextlib
import json
import os

import pytest
from hypothesis import HealthCheck, settings
from typer.testing import CliRunner

from nodetally.cli import app
from rig.daemon import COMMAND, Daemon, View, as_flags, run
from rig.host import Host
from rig.programs import running
from rig.repair import QUICK
from rig.smi import Smi

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def host(tmp_path):
    return Host(tmp_path)


@pytest.fixture
def serve(host):
    """Starts daemons on the fake host, and sees that none ends with a traceback."""
    daemons = []

    def start(**options):
        daemons.append(Daemon(host, **options))
        return daemons[-1]

    yield start
    for daemon in daemons:
        daemon.stop()
    for daemon in daemons:
        assert "Traceback" not in daemon.log, daemon.log


@pytest.fixture
def cli(host, monkeypatch):
    """Runs a command in this process, which saves an interpreter's start. Workers are real."""

    def invoke(*arguments, env=(), **settings):
        wanted = host.environment(**dict(env))
        with monkeypatch.context() as patch:
            for name in os.environ.keys() - wanted.keys():
                patch.delenv(name)
            words = [*map(str, arguments), *as_flags(settings)]
            return CliRunner().invoke(app, words, env=wanted, catch_exceptions=False)

    return invoke


@pytest.fixture
def show(cli):
    """What `nodetally show --json` says."""

    def look(*arguments, **options):
        result = cli("show", "--json", *arguments, **options)
        assert result.exit_code == 0, result.stderr
        return View(json.loads(result.stdout))

    return look


@pytest.fixture
def smi(host):
    with contextlib.ExitStack() as stack:
        yield Smi(host, stack)


@pytest.fixture
def repair(host, smi):
    """Runs `nodetally repair` to its end, with the stand-in for nvidia-smi."""
    return lambda *words, **more: run(host, "repair", *words, *as_flags(QUICK | more), env=smi.env)


@pytest.fixture
def start_repair(host, smi):
    """Likewise, but does not wait."""
    with contextlib.ExitStack() as stack:

        def start(*words, **more):
            logs.append(host.folder / f"repair-{len(logs)}.log")
            command = [*COMMAND, "repair", *words, *as_flags(QUICK | more)]
            return stack.enter_context(running(logs[-1], *command, env=host.environment(**smi.env)))

        logs = []
        yield start
    assert not any("Traceback" in log.read_text() for log in logs)


@pytest.fixture
def anyio_backend():
    """For the tests that are coroutines."""
    return "asyncio"
