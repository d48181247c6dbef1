"""The Events that are still to be sent. A failed Event delays no other Event and no other write."""

import logging
from collections import deque

from nodetally.schedulers.kubernetes.cluster import Cluster
from nodetally.schedulers.kubernetes.errors import ClusterError
from nodetally.schedulers.kubernetes.patches import Json
from nodetally.schedulers.kubernetes.retries import Retries

_MOST_EVENTS = 32
_MOST_TRIES = 3
_LONGEST_REST_SECONDS = 60
_log = logging.getLogger("nodetally")


class Outbox:
    """A queue that drops its oldest Event when it is full. Every Event is in the log as well."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Each Event with the number of its failed tries.
        self._unsent: deque[tuple[Json, int]] = deque(maxlen=_MOST_EVENTS)
        self._retries = Retries(_LONGEST_REST_SECONDS)

    def add(self, event: Json) -> None:
        """Keep an Event for the next `send`."""
        self._unsent.append((event, 0))

    def send(self) -> None:
        """Try each Event once, unless the server is away or has asked us to back off."""
        for _ in range(0 if self._retries.seconds_left() else len(self._unsent)):
            event, tries = self._unsent.popleft()
            try:
                self._cluster.create_event(event)
                self._retries.succeeded()
            except ClusterError as error:
                if tries + 1 >= _MOST_TRIES:
                    _log.warning("the API server refuses the Event %s: %s", event["reason"], error)
                else:
                    self._unsent.append((event, tries + 1))
                if error.status is None or error.is_overload:
                    self._retries.failed(error.retry_after)
                    return
