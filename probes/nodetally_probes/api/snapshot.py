"""What the output of a vendor's own tool says of a host. For the built-in vendors; not public."""

from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NamedTuple

from nodetally_probes.api.pci import Function


class ToolOutput(NamedTuple):
    """One moment, as the calls that the vendor's library would have answered."""

    # The command that printed it, such as `nvidia-smi -q`.
    tool: str
    time: datetime | None
    cards: Sequence[Function]
    # Each as a capture has it: `name`, `arguments`, and `answer` and `filled` or else `error`.
    calls: Sequence[Mapping[str, Any]]
    # What this kind of file, or this one, cannot tell.
    untold: Sequence[str]
