"""The wrapper of every polled source, around a read that the test holds up."""

import asyncio
import queue

import pytest

from nodetally.sources.polled import Polled
from rig.clock import ManualClock

pytestmark = pytest.mark.anyio


class Source:
    """Each read waits for the test to hand it an answer, or an error to raise."""

    def __init__(self):
        self.clock, self.answers, self.published, self.reads = ManualClock(), queue.Queue(), [], 0
        self.polled = Polled("reading it", self.read, self.clock, self.take, interval=5, deadline=2)

    def read(self):
        self.reads += 1
        if isinstance(answer := self.answers.get(timeout=30), Exception):
            raise answer
        return answer

    def take(self, status, *answer):
        self.published.append((status.problem, status.last_answer, *answer))

    async def poll(self, *answers):
        polling = asyncio.create_task(self.polled.poll())
        await self.clock.advance()
        for answer in answers:
            self.answers.put(answer)
        await self.clock.advance(0 if answers else 2)
        await polling


async def test_a_read_that_fails_says_why_and_how_old_the_last_answer_is():
    source = Source()

    for answer in ("fine", OSError("no such disk"), KeyError("a bug"), "fine again"):
        await source.poll(answer)

    then = "2026-01-01T00:16:40.000Z"
    assert source.published == [
        ("", None, "fine"),
        ("reading it fails: no such disk", then),
        ("reading it fails: KeyError('a bug')", then),
        ("", None, "fine again"),
    ]


async def test_no_read_is_made_behind_one_that_blocks():
    source = Source()

    for _ in range(3):
        await source.poll()

    assert set(source.published) == {("reading it blocks", None)}
    source.answers.put("late")
    assert source.reads <= 1


async def test_a_poll_is_not_answered_by_a_read_that_began_before_it():
    source = Source()
    first = asyncio.create_task(source.polled.poll())
    await source.clock.advance()

    await source.poll("before", "after")

    assert (source.published[-1], first.done()) == (("", None, "after"), True)
