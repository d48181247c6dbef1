"""Threads for calls that may never return."""

import errno
import threading
from collections.abc import Callable
from queue import SimpleQueue

from nodetally_probes.linux.shortage import NoThreadError

_Inbox = SimpleQueue[Callable[[], None]]


class Threads:
    """Runs each job at once, on a thread that is used again if the job returns.

    Unlike a `ThreadPoolExecutor`, it queues nothing behind a hung job and never holds up an exit.
    """

    def __init__(self) -> None:
        self._idle: list[_Inbox] = []

    def start(self, job: Callable[[], None]) -> None:
        """Raises NoThreadError."""
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            try:
                threading.Thread(target=self._serve, args=(inbox,), daemon=True).start()
            except RuntimeError:
                raise NoThreadError(errno.EAGAIN, "no thread can be started") from None
        inbox.put(job)

    def _serve(self, inbox: _Inbox) -> None:
        while True:
            inbox.get()()
            self._idle.append(inbox)
