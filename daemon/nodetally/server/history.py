"""The body of `/v1/events`. Every choice of events is a view of one rendering."""

import zlib
from collections.abc import Sequence
from itertools import accumulate, pairwise

from nodetally.api import Event, wire


class HistoryBody:
    """Renders the history on first use after a change."""

    def __init__(self, simulated: bool) -> None:
        self._ending = b'],"simulated":%s}' % (b"true" if simulated else b"false")
        self._events: Sequence[Event] = ()
        self._text = memoryview(b"")
        # Changes with any event of the history, as last rendered.
        self.digest = ""
        # Where each event's JSON lies, with the comma before it; by the object's identity.
        self._spans: dict[int, tuple[int, int]] = {}

    def parts(self, events: Sequence[Event], chosen: Sequence[Event]) -> list[bytes | memoryview]:
        """The JSON of some of the events, in pieces to be sent in turn."""
        if events is not self._events:
            rendered = [b"," + wire.dump(event) for event in events]
            spans = pairwise(accumulate(map(len, rendered), initial=0))
            self._events, self._text = events, memoryview(b"".join(rendered))
            self.digest = f"{zlib.crc32(self._text):08x}"
            self._spans = dict(zip(map(id, events), spans, strict=True))
        runs: list[list[int]] = []
        for start, end in (self._spans[id(event)] for event in chosen):
            if runs and runs[-1][1] == start:
                runs[-1][1] = end
            else:
                # The first event needs no comma.
                runs.append([start + (not runs), end])
        return [b'{"events":[', *(self._text[start:end] for start, end in runs), self._ending]
