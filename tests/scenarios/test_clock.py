"""Moments that a real clock meets too seldom to test."""

import asyncio
import itertools
import time

import pytest

from nodetally.settings import load
from nodetally.state import marks
from nodetally.state.records import Mark
from nodetally.tally import Tally


@pytest.mark.parametrize("looks", [2, 3])
def test_a_pause_ends_between_any_two_looks_at_the_clock(host, monkeypatch, looks):
    host.add_nvidia()
    marks.write(host.state_dir, Mark("pause", "token", until=1000))
    environ = host.environment()
    for name, value in environ.items():
        monkeypatch.setenv(name, value)
    clock = itertools.chain([999.99] * looks, itertools.count(1001))

    async def offered():
        tally, answered = Tally(load(None, environ).settings, environ, owner=True), asyncio.Event()
        tally.ledger.follow(lambda node: node.resources.allocatable.get("GPU") and answered.set())
        monkeypatch.setattr(time, "time", lambda: next(clock))
        async with asyncio.timeout(30), asyncio.TaskGroup() as tasks:
            running = tasks.create_task(tally.run())
            await answered.wait()
            running.cancel()
        return tally.ledger.node().resources.allocatable["GPU"]

    assert asyncio.run(offered()) == 1
