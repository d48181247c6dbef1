"""PCI functions and their addresses."""

import re
from dataclasses import dataclass
from typing import NamedTuple

# Base classes with their subclasses.
VGA, CONTROLLER_3D, OTHER_DISPLAY, COPROCESSOR, ACCELERATOR = 0x0300, 0x0302, 0x0380, 0x0B40, 0x1200
DISPLAY_CLASSES = (VGA, CONTROLLER_3D, OTHER_DISPLAY)
_ADDRESS = re.compile(r"(?:([0-9a-f]{1,8}):)?([0-9a-f]{2}):([01][0-9a-f])\.([0-7])")


@dataclass(frozen=True)
class Function:
    """One PCI function. The kernel caches all of this, so reading it touches no device."""

    address: str
    vendor: int
    device: int
    # Base class and subclass, such as 0x0302.
    kind: int
    subsystem_device: int | None = None
    driver: str | None = None
    # The physical function, if this is a virtual one.
    parent: str | None = None
    numa_node: int | None = None
    local_cpus: str | None = None
    # The addresses of the bridges between the function and the CPU.
    bridges: tuple[str, ...] = ()
    # The firmware's name for the slot that holds the card.
    slot: str | None = None


def parse_address(text: str) -> str | None:
    """Spell an address as sysfs does; libraries use upper case and longer domains."""
    if not (match := _ADDRESS.fullmatch(text.strip().lower())):
        return None
    return f"{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}.{match[4]}"


class Model(NamedTuple):
    """What a PCI id alone says about a card."""

    product: str | None
    memory_bytes: int | None = None
    # The number of its cores, if jobs are given cores rather than cards.
    cores: int = 0
