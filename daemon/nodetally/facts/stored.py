"""What is remembered across restarts. Later releases must read it: add only optional fields."""

from dataclasses import dataclass, field

from nodetally.api import Event
from nodetally.facts.faults import Fault
from nodetally.facts.host import Machine
from nodetally.facts.marks import Mark
from nodetally.flaps import Flaps

MAX_EVENTS = 1000


@dataclass(frozen=True)
class KnownPartition:
    """A partition as it was last seen."""

    # `Partition.name`.
    suffix: str | None = None
    profile: str | None = None
    uuid: str | None = None
    product: str | None = None
    index: int | None = None
    memory_bytes: int | None = None
    device_files: tuple[str, ...] = ()


@dataclass(frozen=True)
class KnownCard:
    """A card as it was last seen."""

    vendor: str
    id: str
    boot_id: str | None = None
    # False for a card that is on the bus but not this node's to offer.
    ours: bool = True
    # Whether a working library has ever listed it.
    listed: bool = False
    uuid: str | None = None
    pci_address: str | None = None
    # The card's PCI device id; None if the card was not on the bus.
    pci_device: int | None = None
    parent: str | None = None
    product: str | None = None
    index: int | None = None
    minor: int | None = None
    compute_capability: str | None = None
    memory_bytes: int | None = None
    device_files: tuple[str, ...] = ()
    partitions: tuple[KnownPartition, ...] | None = None
    serial: str | None = None
    part_number: str | None = None
    firmware_version: str | None = None
    slot: str | None = None
    inforom_version: str | None = None


@dataclass(frozen=True)
class KnownPort:
    """A network port that has been active in this boot."""

    # The adapter's PCI address and the port's number, since udev may rename the adapter.
    key: str
    id: str
    pci_address: str | None = None
    # The highest that it has had.
    rate_bits_per_second: int | None = None
    link_layer: str | None = None


@dataclass(frozen=True)
class Recorded:
    """What the history last said of a device, a probe or the node, so that it says it once."""

    # A device's health, the node's, or a probe's state; empty while nothing has been said.
    state: str = ""
    # When each of its reasons began, by the code; the node's have their subject after a space.
    since: dict[str, str] = field(default_factory=dict)
    uuid: str | None = None
    serial: str | None = None
    probe: str = ""
    driver_version: str | None = None
    # The node has been rebooted since the card last gave its name, so another may be in its slot.
    is_unconfirmed: bool = False
    power_limit_watts: float | None = None


@dataclass(frozen=True)
class Record:
    """All that the history has said, and that still holds."""

    # By the device's id, and by the probe's name.
    devices: dict[str, Recorded] = field(default_factory=dict)
    probes: dict[str, Recorded] = field(default_factory=dict)
    node: Recorded = Recorded()
    marks: tuple[Mark, ...] = ()
    # When the last repair that the history has told of began.
    last_repair: str | None = None


@dataclass(frozen=True)
class State:
    """`state.json`."""

    machine: Machine | None = None
    cards: tuple[KnownCard, ...] = ()
    faults: tuple[Fault, ...] = ()
    # Tokens of the `clear` marks that have been carried out, so that none acts twice.
    cleared: tuple[str, ...] = ()
    ports: tuple[KnownPort, ...] = ()
    # The most links that each card has had up in this boot.
    most_links_up: dict[str, int] = field(default_factory=dict)
    # From when on a daemon has watched this machine.
    first_ran: str | None = None
    # The sequence number of the last line in this boot's kernel log that made or cured a latch.
    log_position: int | None = None
    # The times at which each card was withdrawn for a fault, in seconds since the epoch.
    episodes: dict[str, Flaps] = field(default_factory=dict)
    # None if the state is from a release that kept no record.
    record: Record | None = None


@dataclass(frozen=True)
class History:
    """`events.json`."""

    events: tuple[Event, ...] = ()
