"""Marking each call into a driver, so that a slow device can be told from a hung one."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

_CALL = nullcontext()
_thread = threading.local()


def driver_call() -> AbstractContextManager[None]:
    """Wrap one call that may block: `with driver_call(): ...`.

    `deadline` starts anew at each such call. If a probe marks no calls, `deadline` covers a whole
    read.
    """
    if before_call := getattr(_thread, "before_call", None):
        before_call()
    return _CALL


def watch_this_thread(before_call: Callable[[], None]) -> None:
    """Have `before_call` run ahead of each driver call that this thread makes from now on."""
    _thread.before_call = before_call
