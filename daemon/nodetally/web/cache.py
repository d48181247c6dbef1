"""Bytes rendered on first use after a change."""

from collections.abc import Callable, Hashable

from nodetally.model import Node


class RenderCache:
    """Holds renderings of one node. Staleness makes a new node, so none can outlive its data."""

    def __init__(self) -> None:
        self._node: Node | None = None
        self._bodies: dict[Hashable, bytes] = {}

    def get(self, node: Node, key: Hashable, render: Callable[[], bytes]) -> bytes:
        """`key` must come from a small, fixed set."""
        if node is not self._node:
            self._node, self._bodies = node, {}
        if (body := self._bodies.get(key)) is None:
            body = self._bodies[key] = render()
        return body
