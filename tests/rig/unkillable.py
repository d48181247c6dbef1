"""Making a process survive SIGKILL, as one in uninterruptible sleep does.

A tracer that asks to see a process exit holds it at that point, with its files still open.
"""

import ctypes
import os

import pytest

_SEIZE, _DETACH, _TRACE_EXIT, _ALL_CHILDREN = 0x4206, 17, 0x40, 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = [ctypes.c_long] * 4


def hold(pid):
    if _libc.ptrace(_SEIZE, pid, 0, _TRACE_EXIT):
        pytest.skip(f"ptrace is not allowed here: {os.strerror(ctypes.get_errno())}")


def release(pid):
    """Let a held process finish dying."""
    os.waitpid(pid, _ALL_CHILDREN)
    _libc.ptrace(_DETACH, pid, 0, 0)
