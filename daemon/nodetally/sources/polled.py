"""The one way to poll a source: on a thread, with a deadline, and never two reads at once."""

import asyncio
from collections.abc import Callable

from nodetally.api.sources import SourceStatus
from nodetally.sources.source import Publish
from nodetally.system.clock import Clock
from nodetally.system.threads import in_thread
from nodetally.times import timestamp


class Polled:
    """A source made of one function, which may block or raise.

    It publishes a `SourceStatus`, followed by the function's answer if there is one. While there
    is none, the last answer stands, and the status gives a warning and the "up" metric.
    """

    def __init__(
        self,
        what: str,
        read: Callable[[], object],
        clock: Clock,
        publish: Publish,
        *,
        interval: float,
        deadline: float,
    ) -> None:
        """`what` begins the warning, as in "reading /proc/mdstat"."""
        self._what, self._read, self._clock, self._publish = what, read, clock, publish
        self._interval, self._deadline = interval, deadline
        self._is_reading = False
        # Set once the latest read has ended, or has passed its deadline.
        self._settled = asyncio.Event()
        self._last_answer: str | None = None

    async def poll(self) -> None:
        """Report what a read that begins after this call finds, or that reading blocks."""
        if self._is_reading and self._settled.is_set():
            self._report_trouble("blocks")
            return
        if self._is_reading:
            await self._settled.wait()
        if not self._is_reading:
            self._start()
        await self._settled.wait()

    async def run(self) -> None:
        """Poll until cancelled."""
        while True:
            due_at = self._clock.now() + self._interval
            await self.poll()
            await self._clock.sleep(due_at - self._clock.now())

    def _start(self) -> None:
        def on_deadline() -> None:
            self._report_trouble("blocks")
            self._settled.set()

        def on_end(reading: asyncio.Future[object]) -> None:
            cancel_deadline()
            self._is_reading = False
            self._settled.set()
            if error := reading.exception():
                self._report_trouble(
                    f"fails: {error if isinstance(error, OSError) else repr(error)}"
                )
            else:
                self._last_answer = timestamp(self._clock.wall())
                self._publish(SourceStatus(), reading.result())

        self._is_reading, self._settled = True, asyncio.Event()
        cancel_deadline = self._clock.call_later(self._deadline, on_deadline)
        in_thread(self._read).add_done_callback(on_end)

    def _report_trouble(self, trouble: str) -> None:
        self._publish(SourceStatus(f"{self._what} {trouble}", self._last_answer))
