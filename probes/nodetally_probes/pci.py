"""The PCI bus, as sysfs shows it."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from nodetally_probes.sysfs import link_name, list_names, read_int, read_text

_DEVICES = "sys/bus/pci/devices"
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


def parse_address(text: str) -> str | None:
    """Spell an address as sysfs does; libraries use upper case and longer domains."""
    if not (match := _ADDRESS.fullmatch(text.strip().lower())):
        return None
    return f"{int(match[1] or '0', 16):04x}:{match[2]}:{match[3]}.{match[4]}"


def folder(root: Path, address: str) -> str:
    """Where a function's files are."""
    return f"{root}/{_DEVICES}/{address}"


def addresses(root: Path) -> list[str]:
    """Every function on the bus. An empty list means "cannot tell", not "no devices"."""
    return list_names(f"{root}/{_DEVICES}")


def read_function(root: Path, address: str) -> Function | None:
    """Describe a function; None if it has gone or its ids cannot be read."""
    path = folder(root, address)
    vendor, device = read_int(f"{path}/vendor", 16), read_int(f"{path}/device", 16)
    if vendor is None or device is None:
        return None
    numa_node = read_int(f"{path}/numa_node")
    return Function(
        address=parse_address(address) or address,
        vendor=vendor,
        device=device,
        kind=(read_int(f"{path}/class", 16) or 0) >> 8,
        subsystem_device=read_int(f"{path}/subsystem_device", 16),
        driver=link_name(f"{path}/driver"),
        parent=link_name(f"{path}/physfn"),
        numa_node=numa_node if numa_node is not None and numa_node >= 0 else None,
        local_cpus=read_text(f"{path}/local_cpulist") or None,
    )


def functions(root: Path) -> list[Function]:
    """Describe every function on the bus."""
    return [found for address in addresses(root) if (found := read_function(root, address))]


def is_asleep(root: Path, address: str) -> bool:
    """Whether the device is powered down, so that any query would wake it."""
    return read_text(f"{folder(root, address)}/power/runtime_status") == "suspended"


def link_widths(
    root: Path, address: str | None, current: int | None = None, allowed: int | None = None
) -> dict[str, int | None]:
    """The link's width, and the width that card and slot both allow, as readings.

    `current` and `allowed` are a library's figures, where it has them. The card's own maximum
    says nothing unless the slot's is known too: many a good card sits in a narrower slot.
    """
    widths, limits = [current], [allowed]
    if address is not None:
        path = folder(root, address)
        widths.append(read_int(f"{path}/current_link_width"))
        if slot := read_int(os.path.join(path, os.pardir, "max_link_width")):
            card = read_int(f"{path}/max_link_width")
            limits += [card, slot] if card or allowed else []
    return {
        "pcie_link_width": min(filter(None, widths), default=None),
        "pcie_link_width_max": min(filter(None, limits), default=None),
    }
