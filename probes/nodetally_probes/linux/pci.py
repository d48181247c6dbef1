"""The PCI bus, as sysfs shows it."""

from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from nodetally_probes.api.pci import Function, parse_address
from nodetally_probes.linux.sysfs import (
    link_name,
    link_target,
    list_names,
    read_int,
    read_start,
    read_text,
)

_DEVICES = "sys/bus/pci/devices"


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
        bridges=_bridges(path),
    )


def _bridges(link: str) -> tuple[str, ...]:
    return tuple(filter(None, map(parse_address, (link_target(link) or "").split("/")[:-1])))


def with_current_driver(root: Path, function: Function) -> Function:
    """The driver is all that changes while a function stays on the bus."""
    driver = link_name(f"{folder(root, function.address)}/driver")
    return function if driver == function.driver else replace(function, driver=driver)


def functions(root: Path, vendor: int) -> list[Function]:
    """Describe one vendor's functions."""
    own = (a for a in addresses(root) if read_int(f"{folder(root, a)}/vendor", 16) == vendor)
    return [found for address in own if (found := read_function(root, address))]


def is_asleep(root: Path, address: str) -> bool:
    """Whether the device is powered down, or on its way there or back."""
    path = folder(root, address)
    if (status := read_text(f"{path}/power/runtime_status")) is not None:
        return status in ("suspending", "suspended", "resuming")
    return read_text(f"{path}/power_state") == "D3cold"


def has_fallen_off(root: Path, address: str) -> bool:
    """Whether the device's configuration space reads all ones. No other sysfs file shows that."""
    # More than the ids is read, because the ids are all ones in a healthy virtual function too.
    return set(read_start(f"{folder(root, address)}/config", 12)) == {0xFF}


def render_nodes(root: Path, address: str) -> tuple[str, ...]:
    """A GPU's files under /dev/dri."""
    names = list_names(f"{folder(root, address)}/drm")
    return tuple(f"/dev/dri/{name}" for name in names if name.startswith("renderD"))


def class_numbers(root: Path, name: str, prefix: str) -> dict[str, int]:
    """The N of each `/sys/class/<name>/<prefix>N`, by the address of its device."""
    base = f"{root}/sys/class/{name}"
    return {
        link_name(f"{base}/{entry}/device") or entry: int(number)
        for entry in list_names(base)
        if (number := entry.removeprefix(prefix)).isdecimal()
    }


def with_slots(root: Path, found: Iterable[Function]) -> list[Function]:
    """The functions, with their slots. A card with its own switch gets that bridge's slot."""
    base = f"{root}/sys/bus/pci/slots"
    names = {read_text(f"{base}/{name}/address"): name for name in list_names(base)}

    def slot(function: Function) -> str | None:
        path = (function.parent or function.address, *reversed(function.bridges))
        return next(filter(None, (names.get(address[:-2]) for address in path)), None)

    return [replace(function, slot=slot(function)) for function in found]
