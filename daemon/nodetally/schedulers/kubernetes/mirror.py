"""A copy of some objects that a watch keeps current, so that a quiet node costs no request."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from http import HTTPStatus

from nodetally.schedulers.kubernetes.errors import ClusterError
from nodetally.schedulers.kubernetes.patches import Json
from nodetally.schedulers.kubernetes.retries import Retries

_LONGEST_RETRY_SECONDS = 60
_log = logging.getLogger("nodetally")


class Mirror:
    """While `objects` is None no copy can be trusted, and the reader must ask the server."""

    def __init__(self) -> None:
        self.objects: list[Json] | None = None

    def follow(
        self, watch: Callable[[], Iterator[list[Json]]], changed: Callable[[], None]
    ) -> None:
        """Keep the copy current from now on, on a thread, and call `changed` at each change."""
        threading.Thread(target=self._follow, args=(watch, changed), daemon=True).start()

    def distrust(self) -> None:
        """Drop the copy before a write. A watch that has silently died would never report it."""
        self.objects = None

    def _follow(
        self, watch: Callable[[], Iterator[list[Json]]], changed: Callable[[], None]
    ) -> None:
        retries, has_warned = Retries(_LONGEST_RETRY_SECONDS), False
        while True:
            began = time.monotonic()
            try:
                for self.objects in watch():
                    changed()
            except ClusterError as error:
                self.objects = None
                # Other errors are not logged here, because the reader meets and logs them too.
                if error.status == HTTPStatus.FORBIDDEN and not has_warned:
                    _log.warning("asking every few seconds, since we may not watch: %s", error)
                    has_warned = True
                if time.monotonic() > began + _LONGEST_RETRY_SECONDS:
                    retries.succeeded()
                retries.failed(error.retry_after)
            time.sleep(retries.seconds_left())
