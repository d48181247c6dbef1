"""A card as the inventory sees it, and its translation to and from the stored record."""

from dataclasses import dataclass
from enum import Enum

from nodetally.facts.stored import KnownCard, KnownPartition
from nodetally.facts.vendors import Answer
from nodetally_probes.api import DeviceReport, Identity, Partition
from nodetally_probes.api.pci import Function

_TOTAL = "memory_total_bytes"


class Presence(Enum):
    """How we know of a card. The value is the reason code that it earns, if any."""

    LISTED = "listed"
    # The card is believed to be present, but its library has not been able to confirm that.
    UNASKED = "unasked"
    NOT_LISTED = "not_listed"
    GONE = "missing"
    EXPECTED = "expected"
    PASSED_THROUGH = "passed_through"
    NOT_GIVEN = "not_given"
    NEVER_LISTED = "never_listed"
    PARENT = "partitioned"

    @property
    def is_ours(self) -> bool:
        """Whether such a card is the node's to offer."""
        return self.value not in ("passed_through", "not_given", "never_listed", "partitioned")


@dataclass(frozen=True)
class Card:
    """One physical card, or one virtual function."""

    id: str
    presence: Presence
    # The card's identity and partitions: from its answer if it could be read, else as stored.
    description: DeviceReport
    answer: Answer | None = None
    function: Function | None = None
    known: KnownCard | None = None

    @property
    def key(self) -> str:
        """The name under which the card's faults are kept, so they follow it to any slot."""
        return self.description.identity.uuid or self.id

    @property
    def index(self) -> int | None:
        """The card's place in the library's list now. A stored index may be another card's."""
        return self.answer.report.identity.index if self.answer else None

    @property
    def slot(self) -> str | None:
        """The physical slot in which a technician finds the card."""
        return (self.function and self.function.slot) or self.description.identity.slot

    @property
    def parent(self) -> str | None:
        """The address of the physical function, if this card is a virtual function."""
        return self.function.parent if self.function else None


def memory_of(report: DeviceReport) -> int | None:
    """A device's memory size."""
    total = report.readings.get(_TOTAL)
    return None if total is None else int(total)


def recall(known: KnownCard, address: str | None) -> DeviceReport:
    """Describe a card from its stored record."""
    identity = Identity(
        uuid=known.uuid,
        pci_address=address,
        product=known.product,
        index=known.index,
        minor=known.minor,
        compute_capability=known.compute_capability,
        device_files=known.device_files,
        serial=known.serial,
        part_number=known.part_number,
        firmware_version=known.firmware_version,
        slot=known.slot,
        inforom_version=known.inforom_version,
    )
    parts = None if known.partitions is None else tuple(map(_recall_partition, known.partitions))
    return DeviceReport(identity, {_TOTAL: known.memory_bytes}, partitions=parts)


def _recall_partition(part: KnownPartition) -> DeviceReport:
    identity = Identity(
        uuid=part.uuid,
        product=part.product,
        index=part.index,
        device_files=part.device_files,
        partition=Partition.named(part.suffix or "", part.profile),
    )
    return DeviceReport(identity, {_TOTAL: part.memory_bytes})


def remember(card: Card, vendor: str, boot_id: str | None) -> KnownCard:
    """What to store of a card that is present."""
    identity, is_split = card.description.identity, card.description.partitions is not None
    parts = card.description.parts().items()
    return KnownCard(
        vendor=vendor,
        id=card.id,
        boot_id=boot_id,
        ours=card.presence.is_ours,
        listed=card.presence is Presence.LISTED
        or (card.presence.is_ours and card.known is not None and card.known.listed),
        uuid=identity.uuid,
        pci_address=identity.pci_address,
        pci_device=card.function.device if card.function else None,
        parent=card.parent,
        product=identity.product,
        index=card.index,
        minor=identity.minor,
        compute_capability=identity.compute_capability,
        memory_bytes=memory_of(card.description),
        device_files=identity.device_files,
        partitions=tuple(_remember_partition(*part) for part in parts) if is_split else None,
        serial=identity.serial,
        part_number=identity.part_number,
        firmware_version=identity.firmware_version,
        slot=card.slot,
        inforom_version=identity.inforom_version,
    )


def _remember_partition(partition: Partition, report: DeviceReport) -> KnownPartition:
    who = report.identity
    return KnownPartition(
        suffix=partition.name,
        profile=partition.profile,
        uuid=who.uuid,
        product=who.product,
        index=who.index,
        memory_bytes=memory_of(report),
        device_files=who.device_files,
    )
