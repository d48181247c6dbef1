"""Blocking calls that may never return."""

import asyncio
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

from nodetally_probes.threads import Threads

_T = TypeVar("_T")
_THREADS = Threads()


def in_thread(function: Callable[[], _T]) -> asyncio.Future[_T]:
    """Like `asyncio.to_thread`, but a call that hangs on a disk cannot hold up our exit."""
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:  # Handed to whoever awaits the result.
            result.set_exception(error)

    _THREADS.start(run)
    return asyncio.wrap_future(result)
