"""Asking a Prometheus for series."""

import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from nodetally.api import CannotTellError
from nodetally.client.transport import Transport
from nodetally.outputs.fleet import Series
from nodetally.outputs.losses import Track, Window

_TIMEOUT_SECONDS = 30
# Prometheus refuses a query that loads 50 million samples, as a week of a large fleet would.
_STEPS_A_QUERY = 500


class Prometheus:
    """Each method raises CannotTellError."""

    def __init__(self, transport: Transport) -> None:
        self._transport = transport

    def now(self, expression: str) -> list[Series]:
        """An instant query."""
        rows = self._rows("query", {"query": expression}, "value")
        return [Series(labels, float(value[1])) for labels, value in rows]

    def over(self, expression: str, window: Window) -> list[Track]:
        """A range query."""
        tracks: defaultdict[frozenset[tuple[str, str]], dict[int, float]] = defaultdict(dict)
        for first in range(1, window.steps + 1, _STEPS_A_QUERY):
            last = min(first + _STEPS_A_QUERY - 1, window.steps)
            span = {
                "start": window.time_of(first),
                "end": window.time_of(last),
                "step": window.step,
            }
            for labels, values in self._rows(
                "query_range", {"query": expression, **span}, "values"
            ):
                tracks[frozenset(labels.items())] |= {
                    round((time - window.time_of(0)) / window.step): float(value)
                    for time, value in values
                }
        return [Track(dict(labels), values) for labels, values in tracks.items()]

    def _rows(
        self, route: str, query: Mapping[str, object], field: str
    ) -> list[tuple[dict[str, str], Any]]:
        try:
            status, body, _ = self._transport.get(f"/api/v1/{route}", query, _TIMEOUT_SECONDS)
        except CannotTellError as error:
            raise CannotTellError(f"Prometheus cannot be reached: {error}") from None
        try:
            reply = json.loads(body)
            if reply["status"] == "success":
                return [(dict(row["metric"]), row[field]) for row in reply["data"]["result"]]
            cause = reply["error"]
        except (ValueError, LookupError, TypeError):
            cause = body[:200].decode(errors="replace").strip()
        raise CannotTellError(f"Prometheus replied with an error ({status}): {cause}")
