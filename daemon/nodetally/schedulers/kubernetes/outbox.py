"""The Events that are still to be sent. One that fails holds up no other, and no other write."""

import logging
from collections import deque

from nodetally.schedulers.kubernetes.cluster import Cluster
from nodetally.schedulers.kubernetes.errors import ClusterError
from nodetally.schedulers.kubernetes.patches import Json

_MOST_EVENTS = 32
_MOST_TRIES = 3
_log = logging.getLogger("nodetally")


class Outbox:
    """When it is full, the oldest Event gives way. Each of them is in the log as well."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # Each with the number of its failed tries.
        self._unsent: deque[tuple[Json, int]] = deque(maxlen=_MOST_EVENTS)

    def add(self, event: Json) -> None:
        """Keep an Event for the next `send`."""
        self._unsent.append((event, 0))

    def send(self) -> None:
        """Try each Event once. Raises ClusterError only if the server is away or overloaded."""
        for _ in range(len(self._unsent)):
            event, tries = self._unsent.popleft()
            try:
                self._cluster.create_event(event)
            except ClusterError as error:
                if error.status is None or error.is_overload:
                    self._unsent.append((event, tries))
                    raise
                if tries + 1 >= _MOST_TRIES:
                    _log.warning("the API server refuses the Event %s: %s", event["reason"], error)
                else:
                    self._unsent.append((event, tries + 1))
