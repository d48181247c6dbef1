"""`baseline`."""

from nodetally.api import CannotTellError, Health
from nodetally.cli.invocation import Local, Url, say, with_settings
from nodetally.cli.reading import node_or_look
from nodetally.operations.reader import NodeReader
from nodetally.outputs.baseline import as_toml
from nodetally.settings import Loaded
from nodetally.text import listed
from nodetally.verdicts import gaps


@with_settings
def baseline(loaded: Loaded, url: Url = None, local: Local = False) -> None:
    """Print how this node is built, as TOML to append to the settings of every node of its kind."""
    node = node_or_look(NodeReader(loaded, url, local, masks=False))
    unread = [d.id for d in node.devices if d.in_capacity and d.health is Health.UNKNOWN]
    if doubts := gaps(node) or unread:
        raise CannotTellError(f"not all of this node can be read now: {listed(doubts)}")
    unwell = [d.id for d in node.devices if d.in_capacity and d.health is not Health.HEALTHY]
    if unwell or node.health is not Health.HEALTHY:
        say(f"this node may be a poor model, as it is not all healthy: {node.why}")
    print(as_toml(node))
