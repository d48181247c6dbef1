"""AWS Inferentia and Trainium. Ray counts their cores, so each core is a partition of its chip."""

import fcntl
import os
import re
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Model,
    Notify,
    Options,
    Partition,
    Probe,
    Vendor,
)
from nodetally_probes.api.pci import Function
from nodetally_probes.api.quirks import Quirks
from nodetally_probes.linux.bus import BusProbe
from nodetally_probes.linux.native import stamped
from nodetally_probes.linux.sysfs import list_names, read_int, read_text

_CORES_WHERE_PAIRED = 8
# NEURON_IOCTL_DEVICE_BDF_EXT, and its argument: an index, then domain, bus, slot and function.
_ASK_ADDRESS, _ADDRESS = 0x80084E6A, struct.Struct("=4xIIBB2x")
# While a repair is pending, the driver moves the count from the first file to the second.
_UNCORRECTED = ("mem_ecc_uncorrected", "mem_ecc_repairable_uncorrected", "sram_ecc_uncorrected")
_ECC = Finding.ECC_UNCORRECTED


def _one_or_two(value: object) -> str:
    if str(value) not in ("1", "2"):
        raise ValueError(f"{value!r} is neither 1 nor 2")
    return str(value)


VENDOR = Vendor(
    name="aws",
    resource="neuron_cores",
    pci_vendor=0x1D0F,
    models={
        **dict.fromkeys(range(0x7064, 0x7068), Model("Inferentia", cores=4)),
        0x7164: Model("Trainium", cores=2),
        0x7264: Model("Inferentia2", cores=2),
        # These pair their eight cores by default.
        0x7364: Model("Trainium2", cores=4),
        0x7564: Model("Trainium3", cores=4),
        0x7565: Model("Trainium3", cores=4),
    },
    device_nodes=("neuron[0-9]*",),
    type_of=lambda _: "aws-neuron-core",
    visibility_variables=("NEURON_RT_VISIBLE_CORES",),
    settings={"logical_nc_config": _one_or_two},
    probe=f"{__name__}:opened",
    quirks=Quirks(
        reads_ranges=True,
    ),
)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    chips = _Chips(options)
    yield BusProbe(VENDOR, options, chips.describe, chips.read, (Finding.UNAVAILABLE, _ECC))


def _numbers(folder: str, prefix: str) -> list[int]:
    names = (re.fullmatch(rf"{prefix}(\d+)", name) for name in list_names(folder))
    return sorted(int(name[1]) for name in names if name)


def _total(values: Sequence[int | None]) -> int | None:
    """A sum that lacks one of its parts is no reading."""
    return sum(filter(None, values)) if values and None not in values else None


def _address_of(device_file: str) -> str | None:
    """Ask the driver for a chip's PCI address.

    Sysfs does not link a chip to the bus, and large instances do not number chips in bus order.
    """
    try:
        # Opened for writing alone, the file attaches no process and only answers questions.
        with open(os.open(device_file, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as file:
            answer = fcntl.ioctl(file, _ASK_ADDRESS, bytes(_ADDRESS.size))
    except OSError:
        return None
    return "{:04x}:{:02x}:{:02x}.{}".format(*_ADDRESS.unpack(answer))


class _Chips:
    def __init__(self, options: Options) -> None:
        self._root = options.root
        self._addresses: dict[int, str | None] = {}
        self._class = f"{options.root}/sys/class/neuron_device"
        # Each process sets NEURON_LOGICAL_NC_CONFIG for itself, so the operator has to tell us.
        self._pairing = int(options.settings.get("logical_nc_config", 2))

    def describe(self, cards: Sequence[Function]) -> dict[str, Identity]:
        numbers, addresses = _numbers(self._class, "neuron"), [card.address for card in cards]
        self._addresses = {
            n: self._addresses.get(n) or _address_of(f"{self._root}/dev/neuron{n}") for n in numbers
        }
        told = {at: n for n, at in self._addresses.items() if at and at in addresses}
        # Chips that cannot be asked for their address are assumed to be in bus order.
        guessed = zip(
            (address for address in addresses if address not in told),
            (n for n in numbers if self._addresses[n] is None),
            strict=False,
        )
        return dict.fromkeys(addresses, Identity()) | {
            address: Identity(
                minor=n,
                device_files=(f"/dev/neuron{n}",),
                serial=stamped(read_text(f"{self._class}/neuron{n}/info/serial_number")),
            )
            for address, n in (*told.items(), *guessed)
        }

    def read(self, card: Function, identity: Identity) -> DeviceReport:
        folder = f"{self._class}/neuron{identity.minor}"
        if not (physical := _numbers(folder, "neuron_core")):
            unready = (Condition(Finding.UNAVAILABLE, "the driver shows no cores for it"),)
            nominal = VENDOR.nominal_parts(card)
            return DeviceReport(identity, {}, unready, (_ECC,), partitions=nominal)
        size = self._pairing if len(physical) == _CORES_WHERE_PAIRED else 1
        groups = [physical[start : start + size] for start in range(0, len(physical), size)]
        used = {
            n: read_int(f"{folder}/neuron_core{n}/stats/memory_usage/device_mem/total")
            for n in physical
        }
        cores = tuple(
            DeviceReport(
                Identity(
                    index=(identity.minor or 0) * len(groups) + number,
                    partition=Partition("core", number),
                ),
                {"memory_used_bytes": _total([used[n] for n in group])},
            )
            for number, group in enumerate(groups)
        )
        # Older drivers lack some of the files.
        names = [name for name in list_names(f"{folder}/stats/hardware") if name in _UNCORRECTED]
        counts = [read_int(f"{folder}/stats/hardware/{name}") for name in names]
        errors = _total(counts)
        return DeviceReport(
            identity,
            {"ecc_uncorrected_errors": errors},
            # One count above 0 proves the fault, though the total is unknown.
            conditions=(Condition(_ECC),) if errors is None and any(counts) else (),
            unchecked=(_ECC,) if errors is None else (),
            partitions=cores,
        )
