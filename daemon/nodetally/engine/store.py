"""The one place that holds the node. The server reads it, and others follow it."""

import asyncio
import contextlib
import math
from collections.abc import AsyncGenerator, Callable, Sequence

from nodetally.api import Event, Node
from nodetally.system.clock import Clock

# The loop's timers count in milliseconds, and may round down.
_TIMER_SLACK_SECONDS = 0.001


class NodeStore:
    """Always current: a node that has aged is merged again before anyone can read it."""

    def __init__(self, clock: Clock, merge_again: Callable[[], None]) -> None:
        self._clock = clock
        self._merge_again = merge_again
        self._node: Node | None = None
        self._events: Sequence[Event] = ()
        self.is_ready = False
        self._expires_at = math.inf
        self._cancel_timer: Callable[[], None] = lambda: None
        self._followers: set[asyncio.Event] = set()

    def node(self) -> Node | None:
        """The node; None until the host has been scanned."""
        # The timer is not enough: after a freeze, a request may be served before it fires.
        if self._clock.now() >= self._expires_at:
            self._merge_again()
        return self._node

    def ready_node(self) -> Node | None:
        """The node, once every vendor has answered or one deadline has passed."""
        node = self.node()
        return node if self.is_ready else None

    def events(self) -> Sequence[Event]:
        """The history, oldest first. It is the same object for as long as nothing is added."""
        self.node()
        return self._events

    async def first_node(self) -> Node:
        """Wait until there is a node."""
        async with contextlib.aclosing(self.follow()) as nodes:
            return await anext(nodes)

    async def follow(self, at_least_every: float = math.inf) -> AsyncGenerator[Node, None]:
        """The node now, and after each merge. A slow follower skips to the latest."""
        self._followers.add(changed := asyncio.Event())
        try:
            while True:
                changed.clear()
                if node := self.node():
                    yield node
                await self._clock.sleep(at_least_every, changed)
        finally:
            self._followers.remove(changed)

    def publish(
        self, node: Node | None, events: Sequence[Event], *, is_ready: bool, expires_at: float
    ) -> None:
        """Replace the node. It is merged again at `expires_at`, as when an answer goes stale."""
        self._node, self._events = node, events
        self.is_ready, self._expires_at = is_ready, expires_at
        self._cancel_timer()
        if expires_at < math.inf:
            # Followers must hear that data has gone stale, even if nobody reads the node.
            delay = expires_at - self._clock.now() + _TIMER_SLACK_SECONDS
            self._cancel_timer = self._clock.call_later(delay, self._merge_again)
        for changed in self._followers:
            changed.set()
