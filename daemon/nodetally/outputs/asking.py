"""What a caller that waits for the node needs of whoever fetches it."""

from typing import Protocol

from nodetally.api import Node
from nodetally.settings import Settings

# Well inside the 5 s that Slurm's NHC allows a check.
ANSWER_SECONDS = 3.0


class Asker(Protocol):
    """Asks the daemon, or probes the host where no daemon has ever run."""

    settings: Settings
    asks_daemon: bool

    def node(self, patience: float | None = None) -> Node:
        """Raises CannotTellError."""
