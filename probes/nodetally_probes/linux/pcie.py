"""The width and speed of the PCIe link between a card and its slot."""

import re
from pathlib import Path
from typing import NamedTuple

from nodetally_probes.linux import pci
from nodetally_probes.linux.sysfs import read_int, read_text

# By gigatransfers a second.
GENERATIONS = {2.5: 1, 5: 2, 8: 3, 16: 4, 32: 5, 64: 6}
# QEMU's ports claim any width, whatever the real slot has.
_EMULATED = 0x1B36


class Link(NamedTuple):
    """What stays the same while a card is on the bus."""

    # The sysfs folder of the card's end of the link.
    folder: str | None
    # The lanes that card and slot both allow.
    allowed: int | None

    def fastest(self, card: int | None) -> int | None:
        """The highest generation that both the slot and a card of this generation allow."""
        slot = self.generation("../max_link_speed")
        return min(card, slot) if card and slot else card

    def generation(self, file: str) -> int | None:
        """The generation of the speed in one of the card's sysfs files."""
        speed = read_text(f"{self.folder}/{file}") if self.folder else None
        found = re.match(r"[0-9]+(\.[0-9]+)?", speed or "")
        return GENERATIONS.get(float(found[0])) if found else None

    def width_on_bus(self) -> int | None:
        """The lanes in use, as sysfs has them."""
        return read_int(f"{self.folder}/current_link_width") if self.folder else None

    def widths(self, *current: int | None) -> dict[str, int | None]:
        """The readings, from the lanes in use as sysfs and a library have them."""
        width = min(filter(None, current), default=None)
        return {"pcie_link_width": width, "pcie_link_width_max": self.allowed}


def link(root: Path, address: str | None, allowed: int | None = None) -> Link:
    """`allowed` is a library's figure for card and slot together, where it has one."""
    if address is None:
        return Link(None, allowed or None)
    folder = pci.folder(root, address)
    maker, above, beyond = (read_int(f"{folder}{'/..' * n}/vendor", 16) for n in range(3))
    if maker is not None and maker == above == beyond:
        # AMD's and Intel's cards carry a switch, whose inner links say nothing about the slot.
        folder += "/../.."
        above = read_int(f"{folder}/../vendor", 16)
    if above == _EMULATED:
        return Link(folder, None)
    # The card's own maximum says nothing without the slot's: many good cards sit in narrow slots.
    slot = read_int(f"{folder}/../max_link_width")
    card = read_int(f"{folder}/max_link_width") if slot else None
    limits = (allowed, card, slot if card or allowed else None)
    return Link(folder, min(filter(None, limits), default=None))
