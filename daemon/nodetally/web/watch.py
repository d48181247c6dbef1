"""The resource map's bytes and ETag, and the requests that wait for them to change."""

import asyncio
import hashlib

from fastapi import HTTPException, Request

from nodetally import wire
from nodetally.model import Node, ResourceMap

MAX_WAIT_SECONDS = 300
MAX_WATCHERS = 8192


class MapWatch:
    """Follows the ledger, and wakes every watcher when the map changes."""

    def __init__(self, most_connections: int) -> None:
        # Some connections are always left for scrapes.
        self._most = min(MAX_WATCHERS, most_connections * 7 // 8)
        self._map: ResourceMap | None = None
        self._watchers: set[asyncio.Future[None]] = set()
        self._closed = False
        self.body = b""
        self.etag = ""

    def __len__(self) -> int:
        return len(self._watchers)

    def update(self, node: Node) -> None:
        """Take note of a new snapshot."""
        if node.resources != self._map:
            self._map, self.body = node.resources, wire.dump(node.resources)
            self.etag = f'"{hashlib.sha256(self.body).hexdigest()[:32]}"'
            self._wake_all()

    def close(self) -> None:
        """Answer everyone now, and let no one wait again."""
        self._closed = True
        self._wake_all()

    def is_current(self, if_none_match: str) -> bool:
        """Whether the client already has this map."""
        tags = (tag.strip().removeprefix("W/").strip('"') for tag in if_none_match.split(","))
        return any(tag in ("*", self.etag.strip('"')) for tag in tags)

    async def changed(self, request: Request, seconds: float) -> None:
        """Return when the map changes, the time is up, or the client leaves."""
        if len(self._watchers) >= self._most:
            detail = f"{self._most} requests are waiting already, which is the limit"
            raise HTTPException(429, detail, {"Retry-After": "5"})
        if self._closed:
            return
        woken = asyncio.get_running_loop().create_future()
        self._watchers.add(woken)
        left = asyncio.create_task(_departure(request))
        try:
            await asyncio.wait([woken, left], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._watchers.discard(woken)
            left.cancel()

    def _wake_all(self) -> None:
        watchers, self._watchers = self._watchers, set()
        for woken in watchers:
            woken.set_result(None)


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
