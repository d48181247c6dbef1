"""Keeping the daemon's one capability from the programs that it starts."""

import ctypes

_PR_CAP_AMBIENT, _PR_CAP_AMBIENT_LOWER, _CAP_SYSLOG = 47, 3, 34


def withhold_syslog_from_children() -> None:
    """Take CAP_SYSLOG out of the ambient set, which is how a child would get it.

    Each thread has a set of its own, so this must come before any other thread starts.
    """
    arguments = map(ctypes.c_ulong, (_PR_CAP_AMBIENT_LOWER, _CAP_SYSLOG, 0, 0))
    # The call fails only on a kernel that has no ambient set.
    ctypes.CDLL(None).prctl(_PR_CAP_AMBIENT, *arguments)
