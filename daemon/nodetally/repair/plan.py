"""What a card needs, and how far that reaches. Nothing here does any I/O."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from nodetally.api import CannotTellError, Device, Health, Node, ProbeState, Reason
from nodetally.settings.schema import RepairSettings
from nodetally.verdicts import NOT_OWN_FAULTS
from nodetally_probes.vendors import quirks_of


class NoCureError(Exception):
    """The card needs nothing, or nothing that a repair can give it."""


@dataclass(frozen=True)
class Plan:
    """How one card is to be repaired."""

    card: Device
    # The codes of the reasons that call for it.
    codes: tuple[str, ...]
    command: tuple[str, ...]
    # The cards that the command names. For a reboot there are none.
    resets: tuple[Device, ...] = ()
    # Whether the command can end the jobs of other cards, so that the whole node must be idle.
    takes_node: bool = True
    test: tuple[str, ...] = ()

    @property
    def is_reboot(self) -> bool:
        """Whether the command reboots the node, rather than resets a card."""
        return not self.resets


def cards_of(node: Node) -> list[Device]:
    """The node's devices, without their partitions."""
    return [device for device in node.devices if not device.partition]


def family_of(card: Device, node: Node) -> list[Device]:
    """A card and its partitions."""
    return [card, *(d for d in node.devices if d.partition and d.parent == card.id)]


def reasons_of(card: Device, node: Node) -> list[Reason]:
    """The reasons of a card and of its partitions, each code once."""
    reasons = (reason for device in family_of(card, node) for reason in device.reasons)
    return list({reason.code: reason for reason in reasons}.values())


def polls_of(node: Node, card: Device) -> int:
    """How often the daemon has polled the card's vendor."""
    return next((probe.polls for probe in node.probes if probe.name == card.probe), 0)


def is_grave(reason: Reason) -> bool:
    """Whether the reason withdraws its card as broken."""
    return reason.effect in (Health.UNHEALTHY, Health.MISSING)


def plan_for(card: Device, node: Node, settings: RepairSettings) -> Plan:
    """Raises NoCureError, or CannotTellError for a card that cannot be judged or proven now."""
    reasons = reasons_of(card, node)
    grave = [reason for reason in reasons if is_grave(reason)]
    if worn := next((reason for reason in grave if reason.cure == "replace"), None):
        raise NoCureError(f"no reset can mend it: {worn.message}. {worn.remedy}")
    if any(probe.state is ProbeState.PAUSED for probe in node.probes):
        raise CannotTellError("polling is paused, so nothing can be proven")
    if codes := tuple(reason.code for reason in grave if reason.cure == "reboot"):
        if not settings.reboot:
            raise NoCureError(
                f"{codes[0]} needs a reboot; drain and reboot the node, or set `[repair] reboot`"
            )
        return Plan(card, codes, _filled(settings.reboot, card))
    if card.health is Health.UNKNOWN:
        raise CannotTellError(f"it is not known to be at fault: {card.reasons[0].message}")
    # A reset ends every latch, so a mild reason must not call for one beside a grave one that no
    # reset cures. A fault of the host, such as a slowdown, neither calls for one nor forbids it.
    own = [reason for reason in grave if reason.code not in NOT_OWN_FAULTS] or grave
    if other := next((reason for reason in own if reason.cure != "reset"), None):
        raise NoCureError(f"a reset is not its remedy: {other.message}. {other.remedy}")
    if not (codes := tuple(reason.code for reason in reasons if reason.cure == "reset")):
        raise NoCureError("it needs no reset")
    probe = next(probe for probe in node.probes if probe.name == card.probe)
    if not probe.can_tell:
        raise CannotTellError(f"{probe.name} is {probe.state}, so nothing can be proven")
    return _reset(card, codes, node, settings)


def _reset(card: Device, codes: tuple[str, ...], node: Node, settings: RepairSettings) -> Plan:
    tool = quirks_of(card.probe).reset_tool
    request = " ".join(r.message for r in card.reasons if r.code == "reset_required")
    way = next((way for way in tool.ways if re.search(way.sign, request)), None)
    if not (command := settings.reset or (way and way.command)):
        raise NoCureError(f"no command is known to reset {card.vendor} cards; set `[repair] reset`")
    cards = (card, *_peers(card, node))
    # Nothing is known of how far a site's command reaches on cards that we have no command for.
    takes_node = way is None or way.is_shared or len(cards) > 1
    test = _filled(settings.test, card)
    return Plan(card, codes, _filled(command, *cards), cards, takes_node, test)


def _peers(card: Device, node: Node) -> list[Device]:
    """The cards that the vendor's tool resets only together with this one."""
    quirks = quirks_of(card.probe)
    is_service_down = any(quirks.service and r.code == quirks.service.code for r in node.reasons)
    others = (other for other in cards_of(node) if other.probe == card.probe and other != card)
    linked = [other for other in others if other.readings.get("links_up")]
    # A card that has never been read is of the model of the cards on its baseboard.
    capability = next(filter(None, (each.compute_capability for each in (card, *linked))), None)
    if not quirks.reset_tool.needs_peers(capability, is_service_down):
        return []
    # A card that cannot be read does not tell of its links, and is taken to have some.
    is_unread = card.readings.get("memory_total_bytes") is None
    return linked if is_unread or card.readings.get("links_up") else []


def _filled(command: Sequence[str], card: Device, *peers: Device) -> tuple[str, ...]:
    names: dict[str, Sequence[str | None]] = {
        "{uuid}": [card.uuid],
        "{address}": [card.pci_address],
        "{cards}": [name_of(each) for each in (card, *peers)],
    }

    def value_of(found: re.Match[str]) -> str:
        return ",".join(_checked(name, found[0]) for name in names[found[0]])

    return tuple(re.sub(r"\{(?:uuid|address|cards)\}", value_of, word) for word in command)


def name_of(card: Device) -> str:
    """The name by which a vendor's tool knows the card. Raises CannotTellError."""
    return _checked(card.uuid or card.pci_address, "UUID or address")


def _checked(name: str | None, what: str) -> str:
    """A name from the daemon goes into root's command, so it must be no more than a name."""
    if not (name and re.fullmatch(r"\w[\w:.-]*", name, re.ASCII)):
        raise CannotTellError(f"the command needs the card's {what}, and none is known")
    return name
