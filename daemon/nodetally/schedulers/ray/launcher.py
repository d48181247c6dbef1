"""One `ray start --block`, with the processes that it starts."""

import contextlib
import logging
import math
import os
import secrets
import signal
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from subprocess import PIPE, STDOUT
from typing import Literal, NamedTuple

from nodetally.api import RefusedError
from nodetally.text import printable
from nodetally_probes.linux.children import KILL_WAIT_SECONDS, Child
from nodetally_probes.linux.sysfs import list_names, read_text

# A Ray that knows this variable drains its node at SIGTERM, and kills the tasks after so many
# seconds. Ray reads it only once, but some drains have a time limit and others have none. So Ray's
# limit is set to a year, and `Follower` enforces the real one.
_DRAIN_VARIABLE = "RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S"
_YEAR_SECONDS = 365 * 86400
# This variable marks each launcher's processes. A task's child inherits it even
# after leaving the session.
_MARK_VARIABLE = "STARTED_BY_NODETALLY"
_EXIT_SECONDS = 5
_REQUEST_SECONDS = 30
_DEADLINE_FLAG, _NOTICE_SECONDS = "deadline-remaining-seconds", 60
_log = logging.getLogger("nodetally")


class Raylet(NamedTuple):
    """The process that is the Ray node."""

    pid: int
    # The pid of Ray's launcher. If `ray` is a script that does not exec, that is not our child.
    parent: int
    words: list[str]

    def flag(self, name: str) -> str:
        """The value of one of the raylet's arguments."""
        return next((w.partition("=")[2] for w in self.words if w.startswith(f"--{name}=")), "")

    @property
    def drains_at_sigterm(self) -> bool:
        """Whether this Ray drains at SIGTERM. The raylet lies in `ray/core/src/ray/raylet/`."""
        package = Path(self.words[0], "../../../../..")
        constants = os.path.normpath(package / "_private/ray_constants.py")
        return _DRAIN_VARIABLE in (read_text(constants) or "")


class Launcher:
    """Runs Ray in a session of its own, which marks its processes and blocks terminal signals."""

    def __init__(self, ray: str, command: list[str], env: Mapping[str, str], is_head: bool) -> None:
        """`ray` is the user's command. Raises RefusedError."""
        self._ray, self._is_head, self._mark = ray, is_head, secrets.token_hex(16)
        self._raylet: Raylet | None = None
        self._request: Child | None = None
        self._requested_at, self._complaint = -math.inf, ""
        # An old Ray does not know the flag for a deadline.
        self._takes_deadline = True
        self.started_at = time.monotonic()
        drain_seconds = 0 if is_head else _YEAR_SECONDS
        try:
            variables = {**env, _DRAIN_VARIABLE: str(drain_seconds), _MARK_VARIABLE: self._mark}
            # Ray's output goes straight to the user.
            self._process = Child([*command, "--block"], variables, stdout=None, stderr=None)
        except OSError as error:
            raise RefusedError(f"{command[0]} cannot be run: {error.strerror}") from None

    @property
    def raylet(self) -> Raylet | None:
        """The raylet; None until Ray has started it."""
        for pid, parent in self._members() if self._raylet is None else ():
            words = (read_text(f"/proc/{pid}/cmdline") or "").split("\0")
            if words[0].endswith("/raylet"):
                self._raylet = Raylet(pid, parent, words)
                break
        return self._raylet

    @property
    def has_ended(self) -> bool:
        """Whether the node has gone. After a drain, the launcher may outlive it."""
        raylet = self.raylet
        # A head that has lost its raylet still holds the cluster's state.
        has_left = raylet and not self._is_head and not self._member(raylet.pid)
        return self._process.has_exited or bool(has_left)

    def signal_drain(self) -> None:
        """Begin a drain at once, if this Ray can. An older Ray would kill its tasks instead."""
        if (raylet := self.raylet) is None or raylet.drains_at_sigterm:
            self._terminate()

    def request_drain(
        self,
        kind: Literal["PREEMPTION", "IDLE_TERMINATION"],
        why: str,
        every: float,
        deadline: float = math.inf,
    ) -> None:
        """Ask the cluster in the background, unless it was asked within `every` seconds.

        Ray refuses `IDLE_TERMINATION` while the node is busy. Only the node's end shows a success.
        """
        now, raylet = time.monotonic(), self.raylet
        if self._request and (
            self._request.has_exited or now >= self._requested_at + _REQUEST_SECONDS
        ):
            self._take_answer(self._request)
        if raylet is None or self._request or now < self._requested_at + every:
            return
        flags = {
            "address": raylet.flag("gcs-address"),
            # Without the id, Ray may drain the head.
            "node-id": raylet.flag("node_id"),
            "reason": f"DRAIN_NODE_REASON_{kind}",
            "reason-message": f"nodetally: {why}",
        }
        if kind == "PREEMPTION" and self._takes_deadline:
            # Ray Train restarts its run at the earliest deadline that it has ever been told, and
            # reads no deadline as two minutes. So Ray is told the real deadline only when it is
            # near.
            is_near = deadline - now <= _NOTICE_SECONDS
            flags[_DEADLINE_FLAG] = str(
                max(math.ceil(deadline - now), 0) if is_near else _YEAR_SECONDS
            )
        command = [self._ray, "drain-node", *(f"--{k}={v}" for k, v in flags.items())]
        self._requested_at = now
        try:
            self._request = Child(command, os.environ, stdout=PIPE, stderr=STDOUT)
        except OSError as error:
            self._complain(str(error))

    def cancel_request(self) -> None:
        """End a request that is under way, so that the next is made at once."""
        if self._request:
            self._end_request(self._request)
        self._requested_at = -math.inf

    def _take_answer(self, request: Child) -> None:
        status, words = request.status, self._end_request(request)
        if status and "No such option" in words and _DEADLINE_FLAG in words:
            self._takes_deadline, self._requested_at = False, -math.inf
        elif status == 0 or "is not accepted" in words:
            self._complaint = ""
        else:
            last_line = words.strip().rpartition("\n")[2] or f"status {status}"
            self._complain("it gives no answer" if status is None else last_line)

    def _end_request(self, request: Child) -> str:
        """Kill the request's process, and return what it has printed."""
        assert request.stdout
        request.kill()
        request.wait(KILL_WAIT_SECONDS)
        self._request = None
        with request.stdout as output:
            os.set_blocking(output.fileno(), False)
            return (output.read() or b"").decode(errors="replace")

    def _complain(self, cause: str) -> None:
        if cause != self._complaint:
            _log.warning("ray drain-node has failed, and is tried again: %s", printable(cause))
        self._complaint = cause

    def end(self) -> int | None:
        """End every process, tasks included. Returns the launcher's exit status."""
        self.cancel_request()
        # A raylet that exits cleanly tells the cluster, which would otherwise wait for a timeout.
        if (raylet := self.raylet) and self._member(raylet.pid):
            _send(raylet.pid, signal.SIGTERM)
            _wait(lambda: not self._member(raylet.pid))
        self._terminate()
        _wait(lambda: self._process.has_exited)
        _wait(lambda: not [_send(pid, signal.SIGKILL) for pid in _pids() if self._has_started(pid)])
        return self._process.status

    def _terminate(self) -> None:
        launcher = self._raylet and self._member(self._raylet.parent)
        _send(launcher[0] if launcher else self._process.pid, signal.SIGTERM)

    def _has_started(self, pid: int) -> bool:
        if self._member(pid):
            return True
        variables = (read_text(f"/proc/{pid}/environ") or "").split("\0")
        return f"{_MARK_VARIABLE}={self._mark}" in variables

    def _members(self) -> Iterator[tuple[int, int]]:
        return filter(None, map(self._member, _pids()))

    def _member(self, pid: int) -> tuple[int, int] | None:
        """A process's id and its parent's, if it is alive and of the launcher's session."""
        match (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")[2].split():
            case [state, parent, _, session, *_] if state != "Z":
                return (pid, int(parent)) if int(session) == self._process.pid else None
        return None


def _pids() -> Iterator[int]:
    return map(int, filter(str.isdecimal, list_names("/proc")))


def _send(pid: int, number: int) -> int:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.kill(pid, number)
    return pid


def _wait(condition: Callable[[], bool]) -> None:
    """A task that hangs in a dead GPU's driver never ends, so the wait is bounded."""
    give_up = time.monotonic() + _EXIT_SECONDS
    while not condition() and time.monotonic() < give_up:
        time.sleep(0.05)
