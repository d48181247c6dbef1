"""What a resident adapter knows of the daemon, and how it waits for news or a signal."""

import contextlib
import logging
import math
import queue
import signal
import threading
import time
from collections.abc import Callable

from nodetally.api import CannotTellError, Node, RefusedError
from nodetally.client import Client
from nodetally.settings import SettingsError

# A watch is silent while the daemon is away, so the daemon is also asked this often.
_ASK_SECONDS = 5
_log = logging.getLogger("nodetally")


class Feed:
    """Watches the node in a background thread, and wakes the main thread at each change."""

    def __init__(self, ask: Callable[[], Node], connect: Callable[[], Client]) -> None:
        """`ask` returns the node or raises. `ask` and `connect` read the token anew each time."""
        self._ask = ask
        # A SimpleQueue, unlike an Event, may be used from a signal handler.
        self._news: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._asked_at = -math.inf
        self._node: Node | None = None
        self.trouble = ""
        self.is_stopping = False
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # A signal that is ignored, as under nohup, stays ignored.
            if signal.getsignal(number) is not signal.SIG_IGN:
                signal.signal(number, self._stop)
        threading.Thread(target=self._watch, args=(connect,), daemon=True).start()

    def node(self, *, fresh: bool = False) -> Node | None:
        """The node; None while the daemon gives no answer."""
        if fresh or time.monotonic() >= self._asked_at + _ASK_SECONDS:
            before = self.trouble
            try:
                self._node, self.trouble = self._ask(), ""
            except (CannotTellError, SettingsError) as error:
                self._node, self.trouble = None, str(error)
            self._asked_at = time.monotonic()
            if self.trouble != before:
                waiting = f"{self.trouble}; nothing is changed until it answers"
                _log.info("%s", waiting if self.trouble else "the daemon answers")
        return self._node

    def ask(self) -> Node | None:
        """The node as it is now, or None. Unlike `node`, this may be used from any thread."""
        with contextlib.suppress(CannotTellError, SettingsError):
            return self._ask()
        return None

    def wake(self) -> None:
        """End the main thread's `wait`."""
        self._news.put(None)

    def wait(self, seconds: float) -> None:
        """Wait until the node changes, a signal asks us to stop, or the time is up."""
        with contextlib.suppress(queue.Empty):
            self._news.get(timeout=max(seconds, 0))
            self._asked_at = -math.inf
            while True:
                self._news.get_nowait()

    def _stop(self, *_: object) -> None:
        self.is_stopping = True
        self._news.put(None)

    def _watch(self, connect: Callable[[], Client]) -> None:
        while True:
            # These errors are not logged here, because `node` meets and logs the same ones.
            with contextlib.suppress(CannotTellError, RefusedError, SettingsError), connect() as c:
                for _ in c.watch_node():
                    self._news.put(None)
            time.sleep(1)
