"""Intel Gaudi, from the habanalabs driver's sysfs files. Memory and load need HLML."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Notify,
    Options,
    Probe,
    Vendor,
)
from nodetally_probes.api.log import ADDRESS, Signal, table_reader
from nodetally_probes.api.pci import Function
from nodetally_probes.api.quirks import Quirks
from nodetally_probes.api.resets import Reset, ResetTool
from nodetally_probes.api.vendor import models_named
from nodetally_probes.linux import hwmon, pci
from nodetally_probes.linux.bus import BusProbe
from nodetally_probes.linux.native import scaled
from nodetally_probes.linux.sysfs import read_int, read_text

# The status "in reset after device release" is routine after each job.
_WORKING = ("operational", "in reset after device release")
_UNREADABLE = "unreadable"

# The card's address is in the text, and in the prefix too unless that is `accel accel0:`.
_PREFIX = r"(?:habanalabs \S+|accel accel[0-9]+): (?:hl[0-9]+: )?"
_GIVEN_UP = r"(?:Failed to reset! Device is NOT usable|Consecutive [\w ]+, stopping hard reset)"
_WORKS_AGAIN = Signal(cures=("reset_failed", "pcie_fatal"))
_LOG_LINES = {
    rf"{_PREFIX}{ADDRESS} {_GIVEN_UP}": Signal("reset_failed"),
    rf"habanalabs {ADDRESS}: (?:hl[0-9]+: )?{_GIVEN_UP}": Signal("reset_failed"),
    rf"{_PREFIX}Successfully finished resetting the {ADDRESS} device": _WORKS_AGAIN,
    rf"{_PREFIX}Successfully added device {ADDRESS}": _WORKS_AGAIN,
}

VENDOR = Vendor(
    name="intel-gaudi",
    resource="HPU",
    pci_vendor=0x1DA3,
    models=models_named("Intel ", {"GAUDI": "1000 1010", "GAUDI2": "1020", "GAUDI3": "1060 1063"}),
    drivers=("habanalabs",),
    device_nodes=("accel/accel[0-9]*",),
    type_of=lambda product: "-".join(product.split()),
    visibility_variables=("HABANA_VISIBLE_MODULES",),
    probe=f"{__name__}:opened",
    quirks=Quirks(
        read_log=table_reader(("habanalabs ", "accel "), _LOG_LINES),
        reset_tool=ResetTool((Reset(("hl-smi", "--reset-aip", "-i", "{address}")),)),
    ),
)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""

    def describe(cards: Sequence[Function]) -> dict[str, Identity]:
        numbers = pci.class_numbers(options.root, "accel", "accel")
        identities = {}
        for place, card in enumerate(cards):
            # HABANA_VISIBLE_MODULES takes module ids, which need not follow the bus.
            folder = pci.folder(options.root, card.address)
            module = read_int(f"{folder}/module_id")
            number = numbers.get(card.address)
            identities[card.address] = Identity(
                index=place if module is None else module,
                minor=number,
                device_files=() if number is None else (f"/dev/accel/accel{number}",),
                firmware_version=read_text(f"{folder}/cpucp_ver") or None,
                slot=None if module is None else f"module {module}",
            )
        return identities

    def read(card: Function, identity: Identity) -> DeviceReport:
        folder = pci.folder(options.root, card.address)
        status = (read_text(f"{folder}/status") or _UNREADABLE).lower()
        if status not in _WORKING:
            finding = Finding.RESET_REQUIRED if status == "needs reset" else Finding.UNAVAILABLE
            return DeviceReport(
                identity,
                conditions=(Condition(finding, f"its status is {status}"),),
                unchecked=(Finding.RESET_REQUIRED,) if status == _UNREADABLE else (),
            )
        if not options.sensors:
            return DeviceReport(identity)
        limit = scaled(read_int(f"{folder}/max_power"), over=1000)
        return DeviceReport(identity, hwmon.read(folder) | {"power_limit_watts": limit})

    yield BusProbe(VENDOR, options, describe, read, (Finding.UNAVAILABLE, Finding.RESET_REQUIRED))
