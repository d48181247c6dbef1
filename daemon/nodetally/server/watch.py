"""The ETags of the map and of the node, and the requests that wait for an ETag to change."""

import asyncio
import hashlib
from collections.abc import Callable

from fastapi import HTTPException, Request

from nodetally.api import Node, wire
from nodetally.engine.store import NodeStore

MAX_WAIT_SECONDS = 300
MAX_WATCHERS = 8192


def _digest(content: bytes) -> str:
    return f'"{hashlib.sha256(content).hexdigest()[:32]}"'


def _without_readings(node: Node) -> object:
    """What a watcher of the node is woken for."""
    return (
        (node.resources, node.verdict, node.enforce, node.health, node.reasons, node.cordon_reason),
        [
            (d.id, d.uuid, d.verdict, d.own_fault, d.health, d.allocatable, d.reasons)
            for d in node.devices
        ],
        [(probe.name, probe.state) for probe in node.probes],
    )


class Topic:
    """One route's ETag, and who waits for it to change."""

    def __init__(self, watched: Callable[[Node], object], tag: Callable[[object], str]) -> None:
        self._watched, self._tag = watched, tag
        self._node: Node | None = None
        self._last: object = None
        self._etag = ""
        self.waiting: set[asyncio.Future[None]] = set()

    def etag(self, node: Node) -> str:
        """The node's ETag. If it has changed, the waiting requests are woken."""
        if node is not self._node:
            self._node = node
            if (watched := self._watched(node)) != self._last:
                self._last, self._etag = watched, self._tag(watched)
                self.wake()
        return self._etag

    def is_current(self, node: Node, if_none_match: str) -> bool:
        """Whether the client already has the node's current ETag."""
        ours, *theirs = (
            tag.strip().removeprefix("W/").strip('"')
            for tag in (self.etag(node), *if_none_match.split(","))
        )
        return ours in theirs or "*" in theirs

    def wake(self) -> None:
        """End every wait."""
        waiting, self.waiting = self.waiting, set()
        for woken in waiting:
            woken.set_result(None)


class Watchers:
    """The requests that are held, on either route. They share one limit."""

    def __init__(self, most_connections: int) -> None:
        # Some connections are always left for scrapes.
        self._most = min(MAX_WATCHERS, most_connections * 7 // 8)
        self._closed = False
        self.map = Topic(lambda node: node.resources, lambda found: _digest(wire.dump(found)))
        # A weak tag, since the readings in the body change under it.
        self.node = Topic(_without_readings, lambda found: f"W/{_digest(ascii(found).encode())}")

    def __len__(self) -> int:
        return len(self.map.waiting) + len(self.node.waiting)

    async def follow(self, store: NodeStore) -> None:
        """Wake the requests whose answer has changed, until cancelled."""
        async for node in store.follow():
            for topic in (self.map, self.node):
                if topic.waiting:
                    topic.etag(node)

    def close(self) -> None:
        """Answer everyone now, and let no one wait again."""
        self._closed = True
        self.map.wake()
        self.node.wake()

    async def hold(self, topic: Topic, request: Request, seconds: float) -> None:
        """Return when the topic changes, the time is up, or the client leaves."""
        if len(self) >= self._most:
            detail = f"{self._most} requests are waiting already, which is the limit"
            raise HTTPException(429, detail, {"Retry-After": "5"})
        if self._closed:
            return
        woken = asyncio.get_running_loop().create_future()
        topic.waiting.add(woken)
        left = asyncio.create_task(_departure(request))
        try:
            await asyncio.wait([woken, left], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            topic.waiting.discard(woken)
            left.cancel()


async def _departure(request: Request) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
