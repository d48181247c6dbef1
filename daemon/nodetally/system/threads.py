"""Blocking calls that may never return."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Generic, TypeVar

from nodetally_probes.worker.threads import Threads

_T = TypeVar("_T")
_THREADS = Threads()
# The longest that news of a fault waits for a disk.
DISK_SECONDS = 0.5


def in_thread(function: Callable[[], _T]) -> asyncio.Future[_T]:
    """Like `asyncio.to_thread`, but a call that hangs on a disk cannot hold up our exit.

    If no thread can be started, the result is an OSError.
    """
    return _awaitable(_start(function))


class DiskCall(Generic[_T]):
    """A call that the event loop waits for, unless the disk blocks. One runs at a time."""

    def __init__(self, function: Callable[[], _T]) -> None:
        self._function = function
        self._call: Future[_T] | None = None
        self._overdue_at = 0.0

    def run(self) -> None:
        """Start a call and wait briefly for it, unless an earlier call is still overdue."""
        if self._call is None or self._ends_in_time(self._call):
            self._ends_in_time(self._under_way())

    def start(self) -> asyncio.Future[_T]:
        """The result of the call that is under way, or else of a new one."""
        return _awaitable(self._under_way())

    def _under_way(self) -> Future[_T]:
        if self._call is None or self._call.done():
            self._call = _start(self._function)
            self._overdue_at = time.monotonic() + DISK_SECONDS
        return self._call

    def _ends_in_time(self, call: Future[_T]) -> bool:
        return bool(wait([call], max(self._overdue_at - time.monotonic(), 0)).done)


def _awaitable(call: Future[_T]) -> asyncio.Future[_T]:
    result = asyncio.wrap_future(call)
    # A waiter may time out or be stopped, and asyncio logs each error that nobody has looked at.
    result.add_done_callback(lambda done: done.cancelled() or done.exception())
    return result


def _start(function: Callable[[], _T]) -> Future[_T]:
    result: Future[_T] = Future()
    result.set_running_or_notify_cancel()

    def run() -> None:
        try:
            result.set_result(function())
        except Exception as error:  # Handed to whoever awaits the result.
            result.set_exception(error)

    try:
        _THREADS.start(run)
    except OSError as error:
        result.set_exception(error)
    return result
