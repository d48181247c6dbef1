"""Probing without a library: the bus gives the cards, and sysfs the rest, if there is more.

Vendors that are read through sysfs build on `BusProbe`.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from nodetally_probes.api import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Options,
    Vendor,
)
from nodetally_probes.api.pci import VGA, Function
from nodetally_probes.linux import pci, pcie
from nodetally_probes.linux.sysfs import is_there, matching, read_text

# Identifies the cards that have their driver, by address, without waking any. A card that it
# leaves out gets its position in bus order as its index.
Describe = Callable[[Sequence[Function]], dict[str, Identity]]
Read = Callable[[Function, Identity], DeviceReport]


class BusProbe:
    """Lists a vendor's cards, and checks what the bus can tell before `read` is asked."""

    def __init__(
        self,
        vendor: Vendor,
        options: Options,
        describe: Describe,
        read: Read,
        findings: tuple[Finding, ...] = (Finding.UNAVAILABLE,),
        counts_from_zero: bool = False,
    ) -> None:
        """`findings` are the faults that `read` looks for. They stand while a card is unbound.

        With `counts_from_zero`, the runtime numbers only the cards that it was given.
        """
        self._findings = findings
        self._counts_from_zero = counts_from_zero
        self._options = options
        self._vendor = vendor
        self._describe = describe
        self._read = read
        self._cards: dict[str, Function] = {}
        self._identities: dict[str, Identity] = {}

    def listing(self) -> Listing:
        vendor, root = self._vendor, self._options.root
        found = vendor.cards(pci.functions(root, vendor.pci_vendor))
        parents = {card.parent for card in found if not vendor.is_passed_through(card)}
        cards = [
            card
            for card in found
            if not vendor.is_passed_through(card)
            and card.address not in parents
            # A display card that another driver has taken only drives a screen.
            and (card.kind != VGA or card.driver is None or vendor.is_driven(card))
        ]
        driven = [card for card in cards if vendor.is_driven(card)]
        places = {card.address: Identity(index=place) for place, card in enumerate(driven)}
        self._identities = places | self._describe(driven)
        self._cards = {card.address: card for card in cards if self._is_given(card)}
        if self._counts_from_zero:
            given = (card.address for card in driven if card.address in self._cards)
            for place, address in enumerate(given):
                self._identities[address] = replace(self._identities[address], index=place)
        driver = driven[0].driver if driven else None
        version = read_text(f"{root}/sys/module/{driver}/version") if driver else None
        return Listing(tuple(self._cards), driver_version=version)

    def _is_given(self, card: Function) -> bool:
        """A container's sysfs shows every card, but its /dev only those that it may use."""
        files = self._identities.get(card.address, Identity()).device_files
        root = self._options.root
        return not self._options.container or all(is_there(f"{root}{file}") for file in files)

    def identify(self, slot: str) -> Identity:
        identity, model = (
            self._identities.get(slot, Identity()),
            self._vendor.model(self._cards[slot]),
        )
        return replace(
            identity, pci_address=slot, product=(model and model.product) or identity.product
        )

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        card, root = self._cards[slot], self._options.root
        if not self._vendor.is_driven(card):
            detail = f"its driver is {card.driver}" if card.driver else ""
            unbound = (Condition(Finding.DRIVER_NOT_BOUND, detail),)
            return DeviceReport(
                identity,
                conditions=unbound,
                unchecked=self._findings,
                partitions=self._vendor.nominal_parts(card),
            )
        if pci.has_fallen_off(root, slot):
            raise DeviceError(Finding.LOST, "it no longer answers on the bus")
        report = self._read(card, identity)
        link = pcie.link(root, slot)
        return replace(report, readings={**report.readings, **link.widths(link.width_on_bus())})


def numbered_nodes(root: Path, patterns: Sequence[str]) -> dict[int, str]:
    """Device files by the number that they end in."""
    names = (name for pattern in patterns for name in matching(f"{root}/dev", pattern))
    found = ((re.search(r"\d+$", name), name) for name in names)
    return dict(sorted((int(number[0]), f"/dev/{name}") for number, name in found if number))


def bus_only_probe(vendor: Vendor, options: Options) -> BusProbe:
    """The probe of a vendor that declares none."""
    patterns = vendor.device_nodes

    def describe(cards: Sequence[Function]) -> dict[str, Identity]:
        # Nothing links a device file to its card, so the files are assumed to be in bus order.
        nodes = numbered_nodes(options.root, patterns)
        numbers = list(nodes) if len(nodes) == len(cards) else range(len(cards))
        # A missing device file means that a container was not given the card. On a
        # host it is a fault.
        absent = f"/dev/{patterns[0]}" if patterns else None
        return {
            card.address: Identity(
                index=n, device_files=(file,) if (file := nodes.get(n, absent)) else ()
            )
            for card, n in zip(cards, numbers, strict=True)
        }

    def read(card: Function, identity: Identity) -> DeviceReport:
        conditions = [Condition(Finding.BUS_ONLY)]
        if any(not is_there(f"{options.root}{file}") for file in identity.device_files):
            conditions.append(Condition(Finding.NO_DEVICE_FILE, *identity.device_files))
            identity = replace(identity, device_files=())
        return DeviceReport(identity, conditions=tuple(conditions))

    return BusProbe(vendor, options, describe, read, (Finding.NO_DEVICE_FILE,))
