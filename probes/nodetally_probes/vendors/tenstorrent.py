"""Tenstorrent, from its driver's sysfs files. They have no memory and no load."""

import time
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
from nodetally_probes.api.pci import Function
from nodetally_probes.api.vendor import models_named
from nodetally_probes.linux import hwmon, pci
from nodetally_probes.linux.bus import BusProbe
from nodetally_probes.linux.native import stamped
from nodetally_probes.linux.sysfs import exists, read_text

_SILENCE_SECONDS = 3


VENDOR = Vendor(
    name="tenstorrent",
    resource="TTNPU",
    pci_vendor=0x1E52,
    models=models_named("", {"Grayskull": "faca", "Wormhole": "401e", "Blackhole": "b140"}),
    drivers=("tenstorrent",),
    device_nodes=("tenstorrent/[0-9]*",),
    # Ray gives these no type.
    type_of=lambda product: None,
    visibility_variables=("TT_VISIBLE_DEVICES",),
    probe=f"{__name__}:opened",
)


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """There is no library to open."""
    # Each card's last heartbeat, since when it has been unchanged, and whether it has ever changed.
    beats: dict[str, tuple[str | None, float, bool]] = {}

    def identity_of(number: int) -> Identity:
        folder = f"{options.root}/sys/class/tenstorrent/tenstorrent!{number}"
        return Identity(
            index=number,
            minor=number,
            device_files=(f"/dev/tenstorrent/{number}",),
            serial=stamped(read_text(f"{folder}/tt_serial")),
            part_number=stamped(read_text(f"{folder}/tt_card_type")),
            firmware_version=stamped(read_text(f"{folder}/tt_fw_bundle_ver")),
        )

    def describe(cards: Sequence[Function]) -> dict[str, Identity]:
        numbers = pci.class_numbers(options.root, "tenstorrent", "tenstorrent!")
        return {address: identity_of(number) for address, number in numbers.items()}

    def read(card: Function, identity: Identity) -> DeviceReport:
        folder = f"{options.root}/sys/class/tenstorrent/tenstorrent!{identity.minor}"
        beat, now = read_text(f"{folder}/tt_heartbeat") or None, time.monotonic()
        if beat is None and exists(f"{folder}/tt_heartbeat"):
            silent = Condition(Finding.UNAVAILABLE, "its firmware's heartbeat cannot be read")
            return DeviceReport(identity, conditions=(silent,))
        last, since, moved = beats.setdefault(card.address, (beat, now, False))
        if beat != last:
            _, since, moved = beats[card.address] = beat, now, None not in (beat, last)
        stopped = beat is not None and now - since > _SILENCE_SECONDS
        return DeviceReport(
            identity,
            hwmon.read(pci.folder(options.root, card.address)) if options.sensors else {},
            (Condition(Finding.UNAVAILABLE, "its firmware's heartbeat has stopped"),)
            if stopped
            else (),
            # Only a heartbeat that was seen to move clears the finding, even in a new worker.
            unchecked=() if moved or stopped else (Finding.UNAVAILABLE,),
        )

    yield BusProbe(VENDOR, options, describe, read)
