"""A worker's process: starting it, its pipes, and ending it, with every wait bounded."""

import asyncio
import contextlib
import os
import signal
import time
from collections.abc import Callable
from subprocess import PIPE
from typing import BinaryIO

from nodetally_probes import launch
from nodetally_probes.linux.children import KILL_WAIT_SECONDS, Child
from nodetally_probes.worker import protocol

_TAIL_BYTES = 300


class WorkerProcess:
    """A running `python -m nodetally_probes VENDOR`."""

    def __init__(
        self,
        vendor: str,
        lock: BinaryIO | None,
        on_line: Callable[[bytes], None],
        on_hangup: Callable[[], None],
    ) -> None:
        """The process inherits `lock`. `on_hangup` is called if it ends unasked. Raises OSError."""
        self._on_line, self._on_hangup = on_line, on_hangup
        self._loop = asyncio.get_running_loop()
        self._buffer = self._tail = b""
        self.child = child = Child(
            [*launch.COMMAND, vendor],
            launch.with_import_path(os.environ),
            stdin=PIPE,
            stdout=PIPE,
            stderr=PIPE,
            pass_fds=[lock.fileno()] if lock else [],
        )
        assert child.stdin and child.stdout and child.stderr
        self._input, self._output, self._stderr = child.stdin, child.stdout, child.stderr
        for pipe in (self._input, self._output, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self.read)
        self._loop.add_reader(self._stderr.fileno(), self._read_stderr)
        # Whether the process may still send output.
        self.is_connected = True

    @property
    def takes_requests(self) -> bool:
        """False once the process has died, or was asked to stop."""
        return self.is_connected and not self._input.closed

    def send(self, message: object) -> None:
        """Send a message. A dead process raises nothing here; `read` notices its output end."""
        with contextlib.suppress(BrokenPipeError):
            self._input.write(protocol.encode(message))

    def read(self) -> None:
        """Pass on the lines that have come."""
        chunk = self._output.read(1 << 16) if self.is_connected else None
        *lines, self._buffer = (self._buffer + (chunk or b"")).split(b"\n")
        if len(self._buffer) > protocol.MAX_LINE_BYTES:
            lines, self._buffer = [*lines, self._buffer], b""
        for line in lines:
            self._on_line(line)
        if chunk == b"":
            self._loop.remove_reader(self._output.fileno())
            self.is_connected = False
            if not self._input.closed:
                self._on_hangup()

    def cause_of_death(self) -> str:
        """How the process ended, with the last thing that it printed."""
        status = self.child.status or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._read_stderr()
        last = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{cause}: {last}" if last else str(cause)

    def stop(self) -> asyncio.Task[None]:
        """Ask the process to end, and kill it only later: killing a client has wedged drivers."""
        self._input.close()
        return self._loop.create_task(self._see_it_end())

    async def _see_it_end(self) -> None:
        try:
            await self.wait(protocol.STOP_GRACE_SECONDS)
        finally:
            self.child.kill()
            # The worker may have announced a fault just before it ended.
            self.read()
            self.is_connected = False
            for pipe in (self._output, self._stderr):
                self._loop.remove_reader(pipe.fileno())
                pipe.close()
        await self.wait(KILL_WAIT_SECONDS)

    async def wait(self, seconds: float) -> None:
        """Wait until the process has ended, or the time is up."""
        give_up = time.monotonic() + seconds
        # Polled, because a blocking wait on a process in uninterruptible sleep never returns.
        while self.child.status is None and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _read_stderr(self) -> None:
        chunk = None if self._stderr.closed else self._stderr.read(1 << 16)
        if chunk == b"":
            self._loop.remove_reader(self._stderr.fileno())
        self._tail = (self._tail + (chunk or b""))[-_TAIL_BYTES:]
