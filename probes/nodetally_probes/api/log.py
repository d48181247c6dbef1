"""What a line of the kernel log can say. For the built-in vendors; not public.

Every pattern is anchored at the start of the message, since a process chooses its own name, and
drivers print that name in the middle of their lines.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import NamedTuple

ADDRESS = r"(?P<address>[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7])"


class Kind(Enum):
    """How a line bears on its code."""

    # The line is counted, and costs what the code's rule says, as when a library announces it.
    EVENT = auto()
    # The line is counted, and itself says how grave it is, where the code alone does not.
    FATAL = auto()
    HARMLESS = auto()
    # The line is not counted, since several lines report one failure. The fault
    # stands until it is cured.
    STATE = auto()


class Signal(NamedTuple):
    """One thing that a line says."""

    # A reason code; empty for a line that only cures.
    code: str = ""
    kind: Kind = Kind.STATE
    # A PCI address, perhaps without its function. None means all of the vendor's cards.
    address: str | None = None
    # The faults that the line shows to be over, each by its code or the start of it.
    cures: tuple[str, ...] = ()
    # Whether the fault is the node's, and not a card's.
    of_node: bool = False
    # Whether the driver's next line may take this line back.
    provisional: bool = False
    # The driver tries again and logs no success, so an old line does not show that it still fails.
    retried: bool = False
    # The part of the node that the line is about, such as a network adapter's address.
    part: str = ""


# Takes a message without the record's header.
LogReader = Callable[[str], Sequence[Signal]]


def table_reader(starts: tuple[str, ...], rows: Mapping[str, Signal]) -> LogReader:
    """Reads the messages that begin with one of `starts`. Each pattern holds an `ADDRESS`."""

    def read(message: str) -> Sequence[Signal]:
        if message.startswith(starts):
            for pattern, signal in rows.items():
                if found := re.match(pattern, message):
                    return [signal._replace(address=found["address"])]
        return ()

    return read


def drm_bound(driver: str) -> str:
    """The pattern of the line with which a graphics driver has finished binding to a card."""
    return rf"(?:{driver} \S+: )?\[drm\] Initialized {driver} [0-9. ]+ for {ADDRESS} on minor"
