"""How a vendor's own tool resets a card."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple


class Reset(NamedTuple):
    """One way to reset a card."""

    # `{address}` stands for the card's, and `{cards}` for all that are reset, joined by commas.
    command: tuple[str, ...]
    # It may reset other cards too, such as those that are linked to this one.
    is_shared: bool = False
    # A pattern for the driver's request that calls for it. The empty one fits all.
    sign: str = ""


class Persistence(NamedTuple):
    """The commands for a mode that keeps a card open, and so blocks its reset."""

    # Each takes the card's name at its end. The first prints `Enabled` while the mode is on.
    query: tuple[str, ...]
    turn_off: tuple[str, ...]
    turn_on: tuple[str, ...]


class ResetTool(NamedTuple):
    """What `nodetally repair` must know of the tool."""

    # The first whose sign fits is used.
    ways: tuple[Reset, ...] = ()
    # A pattern for what the tool prints when another program holds the card.
    blocked: str | None = None
    # Its exit statuses for a reset that it has not begun.
    refusals: tuple[int, ...] = ()
    persistence: Persistence | None = None
    # The processes that keep every card open and run nothing on it, by the kernel's name for them.
    bystanders: tuple[str, ...] = ()
    # The kernel modules that block a reset, though no process holds the card.
    blocking_modules: tuple[str, ...] = ()
    # The device file of a card that its library cannot name, given the host's root and its address.
    device_file: Callable[[Path, str], str | None] = lambda root, address: None
    # Whether a card must be reset together with all that have links. It is given the card's compute
    # capability, and whether the vendor's service has ended.
    needs_peers: Callable[[str | None, bool], bool] = lambda capability, is_service_down: False
