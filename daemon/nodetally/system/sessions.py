"""Ending a child together with all that it has started."""

import contextlib
import os
import signal

# A process may start another while we look. This bounds the chase.
_MOST_PASSES = 10


def kill_session(leader: int) -> None:
    """Kill every process of a child's session. The child must not have been reaped yet.

    Its process group is not enough: `timeout`, and a shell with job control, make their own.
    """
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
