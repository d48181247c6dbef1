"""What the commands that follow the daemon share."""

from nodetally.api import Node
from nodetally.operations.reader import NodeReader
from nodetally.outputs.asking import ANSWER_SECONDS
from nodetally.schedulers.feed import Feed
from nodetally.settings import Loaded
from nodetally.system import logs


def feed_from(loaded: Loaded, url: str | None) -> Feed:
    """Begin to follow the daemon, which need not run yet. Raises RefusedError."""

    def ask() -> Node:
        reader = NodeReader(loaded, url)
        reader.asks_daemon = True
        return reader.node(ANSWER_SECONDS)

    logs.configure(loaded.settings)
    return Feed(ask, lambda: NodeReader(loaded, url).client())
