"""A worker's process: starting it, its pipes, and ending it, with every wait bounded."""

import asyncio
import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Callable
from typing import BinaryIO

from nodetally.system.systemd import child_environment
from nodetally_probes import launch
from nodetally_probes.worker import protocol

KILL_WAIT_SECONDS = 0.3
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
        self._process = subprocess.Popen(
            [*launch.COMMAND, vendor],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            # Not ours: a worker that cannot be killed would hold our caller's pipe open.
            stderr=subprocess.PIPE,
            env=launch.with_import_path(child_environment()),
            pass_fds=[lock.fileno()] if lock else [],
            start_new_session=True,
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._input, self._output = self._process.stdin, self._process.stdout
        self._stderr = self._process.stderr
        for pipe in (self._input, self._output, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self.read)
        self._loop.add_reader(self._stderr.fileno(), self._read_stderr)
        # Whether it may still say something.
        self.is_connected = True

    @property
    def status(self) -> int | None:
        """Its exit status; None while it exists. Asking also reaps it."""
        return self._process.poll()

    @property
    def takes_requests(self) -> bool:
        """False once it has died, or was asked to stop."""
        return self.is_connected and not self._input.closed

    def is_frozen(self) -> bool:
        """Whether a signal has stopped it."""
        with contextlib.suppress(ChildProcessError):
            return bool(
                os.waitid(os.P_PID, self._process.pid, os.WSTOPPED | os.WNOHANG | os.WNOWAIT)
            )
        return False

    def send(self, message: object) -> None:
        """A process that has died is noticed when its output ends, not here."""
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
        status = self.status or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._read_stderr()
        last = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{cause}: {last}" if last else str(cause)

    def stop(self) -> asyncio.Task[None]:
        """Ask first, since killing a client has wedged drivers; then kill, and do not wait long."""
        self._input.close()
        return self._loop.create_task(self._see_it_end())

    async def _see_it_end(self) -> None:
        try:
            await self.wait(protocol.STOP_GRACE_SECONDS)
        finally:
            # Also after a clean exit: the library may have started helpers of its own.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # It may have announced a fault with its last breath.
            self.read()
            self.is_connected = False
            for pipe in (self._output, self._stderr):
                self._loop.remove_reader(pipe.fileno())
                pipe.close()
        await self.wait(KILL_WAIT_SECONDS)

    async def wait(self, seconds: float) -> None:
        """Until the process has ended, or the time is up."""
        give_up = time.monotonic() + seconds
        # Polled, because a blocking wait on a process in uninterruptible sleep never returns.
        while self.status is None and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _read_stderr(self) -> None:
        chunk = None if self._stderr.closed else self._stderr.read(1 << 16)
        if chunk == b"":
            self._loop.remove_reader(self._stderr.fileno())
        self._tail = (self._tail + (chunk or b""))[-_TAIL_BYTES:]
