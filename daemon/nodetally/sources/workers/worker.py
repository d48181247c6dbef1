"""One worker process: starting it, talking to it and ending it, with every wait bounded."""

import asyncio
import contextlib
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Annotated

from pydantic import Field, TypeAdapter, ValidationError

import nodetally_probes
from nodetally.sources.workers.duplicates import Duplicates
from nodetally.sources.workers.lock_files import LockFiles
from nodetally.sources.workers.report import NEVER
from nodetally.sources.workers.round import Outcome, Round
from nodetally.system.systemd import child_environment
from nodetally_probes.api import DeviceEvent, Options, ProbeError, ProbeState
from nodetally_probes.worker import protocol

WORKER_COMMAND = (sys.executable, "-P", "-m", "nodetally_probes")
KILL_WAIT_SECONDS = 0.3
_TAIL_BYTES = 300
# Sent by an operator or the out-of-memory killer: the device being read had no part in it.
_OUTSIDE_SIGNALS = (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP)
# A silent worker is given up after this many short waits, not one long one. If the daemon itself
# is frozen meanwhile, that uses up one wait, and the worker is not blamed.
_WAITS_PER_SILENCE = 4
_LEAST_SILENCE_SECONDS = 1
_MESSAGES: TypeAdapter[protocol.Message] = TypeAdapter(
    Annotated[protocol.Message, Field(discriminator="kind")]
)


def worker_environment() -> dict[str, str]:
    """Ours, with our import path; but not the working folder, which `python -m` puts on it."""
    home = os.path.dirname(os.path.dirname(nodetally_probes.__file__))
    try:
        here = os.getcwd()
    except OSError:
        here = ""
    path = [entry for entry in sys.path if entry and (entry != here or entry == home)]
    return {**child_environment(), "PYTHONPATH": os.pathsep.join(path)}


class Worker:
    """A running `python -m nodetally_probes VENDOR`."""

    def __init__(
        self,
        vendor: str,
        lock_files: LockFiles,
        on_event: Callable[["Worker", DeviceEvent], None],
        on_garbage: Callable[[], None],
    ) -> None:
        self._on_event = on_event
        self._on_garbage = on_garbage
        self._loop = asyncio.get_running_loop()
        self._round: Round | None = None
        self._lines = 0
        self._wake = asyncio.Event()
        self._failure: protocol.Failed | None = None
        self._hung_up = False
        self._buffer = b""
        self._tail = b""
        self.started_at = time.monotonic()
        self.retired_at = self.hung_at = NEVER
        self.rounds = 0
        self.listens = False
        self.duplicates = Duplicates()
        # The slots with a call that has not returned. Some may only be waiting for a lock.
        self.stuck_on: set[str] = set()
        # Those that are proved to be the cause.
        self._hung: set[str] = set()
        self._slots: tuple[str, ...] = ()
        try:
            with lock_files.take() as (self.lock_file, inherited):
                self._process = subprocess.Popen(
                    [*WORKER_COMMAND, vendor],
                    bufsize=0,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    # Not ours: a worker that cannot be killed would hold our caller's pipe open.
                    stderr=subprocess.PIPE,
                    env=worker_environment(),
                    pass_fds=inherited,
                    start_new_session=True,
                )
        except OSError as error:
            raise ProbeError(ProbeState.FAILED, f"no worker can be started: {error}") from None
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self._input, self._output = self._process.stdin, self._process.stdout
        self._stderr = self._process.stderr
        for pipe in (self._input, self._output, self._stderr):
            os.set_blocking(pipe.fileno(), False)
        self._loop.add_reader(self._output.fileno(), self._read_messages)
        self._loop.add_reader(self._stderr.fileno(), self._read_stderr)

    def is_alive(self) -> bool:
        """Whether the process still exists. Asking also reaps it."""
        return self._process.poll() is None

    def is_inside(self, slot: str) -> bool:
        """Whether the process is still in a call that hung on this slot."""
        return slot in self.stuck_on and self.is_alive()

    @property
    def is_connected(self) -> bool:
        """Whether it may still say something."""
        return not (self._hung_up or self._output.closed)

    async def ask(self, request: Options | protocol.Poll, round: Round, patience: float) -> Round:
        """Send a request, and follow the answer until it ends or the worker dies or falls silent.

        Raises ProbeError if the worker reports that the library has failed.
        """
        self._round = round
        self.rounds += isinstance(request, protocol.Poll)
        with contextlib.suppress(BrokenPipeError):
            self._input.write(protocol.encode(request))
        try:
            await self._follow(round, max(patience, _LEAST_SILENCE_SECONDS))
        finally:
            # What the worker says from here on must not change the outcome of this round.
            self._round = None
        if self._failure:
            raise ProbeError(self._failure.state, self._failure.message)
        if round.outcome is None:
            self.stuck_on |= round.in_flight
            round.outcome = await self._explain_silence()
        if round.outcome == "blocked":
            self.hung_at = time.monotonic()
        return round

    async def _follow(self, round: Round, patience: float) -> None:
        quiet_waits = 0
        while round.outcome is None and self.is_connected and not self._failure:
            lines = self._lines
            self._wake.clear()
            timer = self._loop.call_later(patience / _WAITS_PER_SILENCE, self._wake.set)
            try:
                await self._wake.wait()
            finally:
                timer.cancel()
            # If it was we who stalled, the answer is waiting in the pipe.
            self._read_messages()
            quiet_waits = quiet_waits + 1 if self._lines == lines else 0
            if quiet_waits >= _WAITS_PER_SILENCE:
                return

    async def _explain_silence(self) -> Outcome:
        if self._hung_up:
            await self._wait_for_exit(KILL_WAIT_SECONDS)
        elif self.is_alive():
            return "silent"
        return "killed" if -(self._process.returncode or 0) in _OUTSIDE_SIGNALS else "crashed"

    def cause_of_death(self) -> str:
        """How the process ended, with the last thing that it printed."""
        status = self._process.returncode or 0
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._read_stderr()
        last = self._tail.decode(errors="replace").strip().rpartition("\n")[2]
        return f"{cause}: {last}" if last else str(cause)

    async def stop(self) -> None:
        """Ask first, since killing a client has wedged drivers; then kill, and do not wait long."""
        self._input.close()
        try:
            await self._wait_for_exit(protocol.STOP_GRACE_SECONDS)
        finally:
            # Also after a clean exit: the library may have started helpers of its own.
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            # It may have announced a fault with its last breath.
            self._read_messages()
            for pipe in (self._output, self._stderr):
                self._loop.remove_reader(pipe.fileno())
                pipe.close()
        await self._wait_for_exit(KILL_WAIT_SECONDS)

    async def _wait_for_exit(self, seconds: float) -> None:
        give_up = time.monotonic() + seconds
        # Polled, because a blocking wait on a process in uninterruptible sleep never returns.
        while self.is_alive() and time.monotonic() < give_up:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    def _read_stderr(self) -> None:
        chunk = None if self._stderr.closed else self._stderr.read(1 << 16)
        if chunk == b"":
            self._loop.remove_reader(self._stderr.fileno())
        self._tail = (self._tail + (chunk or b""))[-_TAIL_BYTES:]

    def _read_messages(self) -> None:
        chunk = self._output.read(1 << 16)
        if chunk == b"":
            self._loop.remove_reader(self._output.fileno())
            self._hung_up = True
        *lines, self._buffer = (self._buffer + (chunk or b"")).split(b"\n")
        if len(self._buffer) > protocol.MAX_LINE_BYTES:
            self._buffer = b""
            self._discard()
        for line in lines:
            self._take(line)
        if (self._round and self._round.outcome) or self._hung_up or self._failure:
            self._wake.set()

    def _take(self, line: bytes) -> None:
        try:
            message = _MESSAGES.validate_json(line)
        except ValidationError:
            self._discard()
            return
        match message:
            case protocol.Announced(event):
                self._on_event(self, event)
                return
            case protocol.Failed():
                self._failure = message
            case protocol.Opened(listens):
                self.listens = listens
            case protocol.Identified(_, identity):
                self.duplicates.listens_to(identity)
            case protocol.Hung(slot, at):
                self.stuck_on.add(slot)
                self.hung_at = at
                self._note_hung(self._hung | {slot})
            case protocol.Listed(listing):
                self._slots = listing.slots
            case protocol.Left(slot) | protocol.Answered(slot):
                self.stuck_on.discard(slot)
                self._note_hung(self._hung - {slot})
            case protocol.Ended() if self._round:
                self.stuck_on |= self._round.in_flight
        self._lines += 1
        if self._round and self._round.outcome is None:
            self._round.record(message)

    def _note_hung(self, slots: set[str]) -> None:
        if slots != self._hung and self.lock_file:
            self.lock_file.note(self._slots, sorted(slots))
        self._hung = slots

    def _discard(self) -> None:
        if self._round:
            self._round.garbled = True
        self._on_garbage()
