"""The one way to start a child that may hang, and to end it with all that it has started."""

import contextlib
import os
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from subprocess import DEVNULL
from typing import Any

# A process that is stuck in a driver outlives any kill, so no wait for a kill is longer than this.
KILL_WAIT_SECONDS = 0.3
# A process may start another while its session is being killed, so the passes are limited.
_MOST_PASSES = 10


class Child:
    """A process in a session of its own. Any thread may use it.

    The process is reaped only after its session has been killed. Until then no other process can
    get its id, so a signal never reaches an unrelated process.
    """

    def __init__(self, command: Sequence[str], env: Mapping[str, str], **options: Any) -> None:
        """`options` are `Popen`'s. Raises OSError."""
        # Only the daemon may speak to systemd.
        variables = {name: value for name, value in env.items() if name != "NOTIFY_SOCKET"}
        # A child that cannot be killed would hold our own caller's pipes open.
        options = {"stdin": DEVNULL, "stdout": DEVNULL, "stderr": DEVNULL} | options
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] = subprocess.Popen(
            command, bufsize=0, env=variables, start_new_session=True, **options
        )
        self.pid, self.stdin = self._process.pid, self._process.stdin
        self.stdout, self.stderr = self._process.stdout, self._process.stderr

    @property
    def has_exited(self) -> bool:
        """Whether the process has ended. Unlike `status`, this kills nothing."""
        return self._process.returncode is not None or self._is(os.WEXITED)

    @property
    def is_stopped(self) -> bool:
        """Whether a signal has stopped the process."""
        return not self.has_exited and self._is(os.WSTOPPED)

    @property
    def status(self) -> int | None:
        """The exit status; None while the process runs. Once it ends, this kills its session."""
        if self.has_exited:
            self.kill()
        return self._process.returncode

    def wait(self, seconds: float) -> int | None:
        """Wait until the process has ended or the time is up, and return `status`."""
        give_up = time.monotonic() + seconds
        while not self.has_exited and time.monotonic() < give_up:
            time.sleep(0.005)
        return self.status

    def kill(self) -> None:
        """Kill the process's whole session, and do not wait."""
        with self._lock:
            if self._process.returncode is None:
                _kill_session(self.pid)
                self._process.poll()

    def _is(self, state: int) -> bool:
        try:
            return bool(os.waitid(os.P_PID, self.pid, state | os.WNOHANG | os.WNOWAIT))
        except ChildProcessError:  # Another thread has just reaped the process.
            return state == os.WEXITED


def _kill_session(leader: int) -> None:
    """Kill every process group of a session. `timeout` and job control make their own groups."""
    _kill_group(leader)
    killed = {leader}
    # Without a descriptor for /proc, the leader's group is all that can be reached.
    with contextlib.suppress(OSError):
        for _ in range(_MOST_PASSES):
            if not (groups := _groups_in(leader) - killed):
                return
            for group in groups:
                _kill_group(group)
            killed |= groups


def _groups_in(session: int) -> set[int]:
    groups = set()
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        with contextlib.suppress(ProcessLookupError, PermissionError):
            if os.getsid(pid) == session:
                groups.add(os.getpgid(pid))
    return groups - {0}


def _kill_group(group: int) -> None:
    with contextlib.suppress(ProcessLookupError, PermissionError):
        os.killpg(group, signal.SIGKILL)
