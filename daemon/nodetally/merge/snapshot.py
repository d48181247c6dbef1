"""The merge itself: a pure function from the last snapshot and the inputs to the next."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodetally import rules
from nodetally.api import Device, Health, Node, Port, ProbeStatus
from nodetally.api.quantity import plain
from nodetally.merge import stored
from nodetally.merge.cards import Card, Presence
from nodetally.merge.cordons import apply_cordons, cordons_of, in_force
from nodetally.merge.devices import devices_of, unknown_accelerator, withhold
from nodetally.merge.episodes import EpisodeCounter, is_working
from nodetally.merge.events import EventCounter
from nodetally.merge.exclusions import exclusion_warnings
from nodetally.merge.findings import siblings_among
from nodetally.merge.health import assess
from nodetally.merge.inputs import CardState, Inputs, Snapshot
from nodetally.merge.inventory import take_inventory
from nodetally.merge.kernel_log import apply_log
from nodetally.merge.latches import NODE, Latches
from nodetally.merge.node import standing_findings
from nodetally.merge.ports import assess_ports
from nodetally.merge.probes import probe_status
from nodetally.merge.reasons import Cause, apply_rules, reason_for
from nodetally.merge.remedies import filled, with_remedies
from nodetally.merge.resources import on_offer, resource_map
from nodetally.rules.faults import REPEAT_DAYS, REPEATS
from nodetally.state.records import KnownCard, StandingFinding, State
from nodetally.verdicts import judged
from nodetally_probes.api import ProbeState
from nodetally_probes.vendors import all_vendors


def merge(state: State, card_states: Mapping[str, CardState], inputs: Inputs) -> Snapshot:
    """`state` and `card_states` come from the last snapshot; at the start, `state` is from disk."""
    state = stored.still_valid(state, inputs)
    state, card_states, cleared = stored.carry_out_clears(state, card_states, inputs)
    latches, counter = Latches(state.latches), EventCounter(card_states, inputs)
    state = apply_log(state, latches, counter, inputs)
    ports = assess_ports(state.ports, state.source_findings, inputs)
    source_findings = standing_findings(state.source_findings, ports.evaluations, inputs)
    # By the id of the card; the node's own are under None.
    reported: defaultdict[str | None, list[Cause]] = defaultdict(list)
    for found in source_findings:
        reported[found.device].append(Cause(found.code, found.detail, subject=found.part or None))

    episodes = EpisodeCounter(state.episodes, inputs)
    vendors = _Vendors(inputs, card_states, latches, counter, episodes, reported)
    for finding in state.findings:
        vendors.standing[finding.card].append(finding)
    # The stored cards of a vendor that we lack, such as a broken plug-in's, are kept.
    known = [card for card in state.cards if card.vendor not in inputs.reports]
    for name in inputs.reports:
        cards, remembered = _inventory(name, state.cards, card_states, cleared, inputs)
        known += remembered
        vendors.add(name, cards)

    own = [*reported[None], *latches.causes(NODE, inputs.settings.policy)]
    node = _node(vendors.devices, vendors.probes, own, ports.ports, inputs)
    state = replace(
        state,
        cards=tuple(known),
        latches=latches.all(),
        findings=tuple(f for card in known for f in vendors.standing.pop(card.uuid or card.id, ())),
        source_findings=source_findings,
        ports=ports.known,
        episodes=episodes.all(),
    )
    lapses = (inputs.now + mark.until - inputs.epoch for mark in in_force(inputs) if mark.until)
    expires_at = min([ports.expires_at, episodes.expires_at(), *lapses, *vendors.expiries])
    return Snapshot(node, expires_at, state, card_states, tuple(counter.announcements))


@dataclass
class _Vendors:
    """Gathers each vendor's probe and devices, and moves its cards' past along."""

    inputs: Inputs
    card_states: dict[str, CardState]
    latches: Latches
    counter: EventCounter
    episodes: EpisodeCounter
    reported: Mapping[str | None, Sequence[Cause]]
    standing: dict[str, list[StandingFinding]] = field(default_factory=lambda: defaultdict(list))
    devices: list[Device] = field(default_factory=list)
    probes: list[ProbeStatus] = field(default_factory=list)
    expiries: list[float] = field(default_factory=list)

    def add(self, name: str, cards: Sequence[Card]) -> None:
        inputs, vendor, report = self.inputs, all_vendors()[name], self.inputs.reports[name]
        has_answered = report.state is not ProbeState.STARTING
        for card in cards:
            # The log names an address. Until the library answers, the card there may be a new one.
            if card.key != card.id and (card.answer or has_answered):
                self.latches.move(card.id, card.key)
                self.counter.move(card.id, card.key)
        self.counter.hear(name, cards, self.latches)
        self.probes.append(probe := probe_status(name, cards, inputs))
        if probe.state is ProbeState.OK:
            self.expiries.append(report.taken_at + inputs.settings.max_age)
        siblings = siblings_among(cards, vendor, has_answered)
        for card in cards:
            key = card.key
            before = self.card_states.get(key, CardState())
            found = assess(card, probe, before, self.latches, self.standing[key], siblings, inputs)
            self.card_states[key], self.standing[key] = found.card_state, list(found.standing)
            found.causes.extend(self.reported.get(card.id, ()))
            self.expiries.append(found.expires_at)
            devices = list(devices_of(card, vendor, probe, found, inputs))
            # Without its driver, as on its way to a guest, a card has to start working anew.
            is_driven = card.function is None or vendor.is_driven(card.function)
            has_worked = is_driven and (before.has_worked or is_working(devices))
            if has_worked != found.card_state.has_worked:
                self.card_states[key] = replace(found.card_state, has_worked=has_worked)
            faults = self.episodes.count(key, devices, has_worked and before.has_worked)
            if faults >= REPEATS:
                found.causes.append(
                    Cause("repeat_faults", f"{faults} faults in {REPEAT_DAYS} days")
                )
                devices = list(devices_of(card, vendor, probe, found, inputs))
            self.devices += (
                [replace(d, recent_faults=faults) for d in devices] if faults else devices
            )


def _node(
    devices: Sequence[Device],
    probes: Sequence[ProbeStatus],
    causes: Sequence[Cause],
    ports: tuple[Port, ...],
    inputs: Inputs,
) -> Node:
    """`causes` are the node's own."""
    settings = inputs.settings
    devices = [*devices, *map(unknown_accelerator, inputs.host.unknown_accelerators)]
    own = apply_rules(causes, settings.policy)
    if own.health is Health.UNHEALTHY:
        why = own.reasons[0].subject or own.reasons[0].code
        reason = reason_for(Cause("node_unhealthy", why), rules.RULES["node_unhealthy"])
        devices = [withhold(d, reason) if d.in_capacity else d for d in devices]
    devices = list(map(with_remedies, _unique(devices)))
    cordons = cordons_of(devices, inputs)
    of_node = [cordon for cordon in cordons if cordon.device is None]
    final = tuple(apply_cordons(devices, cordons))
    resources = resource_map(final, inputs, bool(of_node))
    adapters = {port.pci_address for port in ports}
    unmatched = exclusion_warnings(
        [x for x in settings.exclude if x not in adapters], final, probes
    )
    of_workers = (
        f"{probe.name}: {warning}"
        for probe in probes
        if probe.state is not ProbeState.NO_HARDWARE
        for warning in inputs.reports[probe.name].warnings
    )
    node = Node(
        resources=resources,
        scope=settings.scope,
        ceilings=resources.allocatable,
        reserved={name: plain(amount) for name, amount in settings.reserved.items()},
        devices=final,
        probes=tuple(probes),
        warnings=(*inputs.warnings, *inputs.marks.problems, *of_workers, *unmatched),
        marks=tuple(mark.token for mark in inputs.marks.found),
        cordon_reason="; ".join(cordon.reason for cordon in of_node if cordon.reason),
        cordons=cordons,
        health=own.health or Health.HEALTHY,
        reasons=tuple(map(filled, own.reasons)),
        kernel_log=inputs.kernel_log,
        ports=ports,
        checks=tuple(inputs.checks.values()),
        enforce=settings.enforce,
    )
    return on_offer(judged(node), inputs.environ)


def _inventory(
    name: str,
    known_cards: Sequence[KnownCard],
    card_states: dict[str, CardState],
    cleared: set[str],
    inputs: Inputs,
) -> tuple[list[Card], list[KnownCard]]:
    known = [card for card in known_cards if card.vendor == name]
    cards, remembered = take_inventory(all_vendors()[name], inputs, known, card_states)
    forgotten = {
        card.known
        for card in cards
        if card.key in cleared
        and (card.presence is Presence.NOT_LISTED or not (card.answer or card.function))
    }
    if not forgotten:
        return cards, remembered
    known = [card for card in known if card not in forgotten]
    return take_inventory(all_vendors()[name], inputs, known, card_states)


def _unique(devices: Sequence[Device]) -> Iterator[Device]:
    """A missing card's address may now hold another vendor's; the one that is there keeps it."""
    uses = Counter(device.id for device in devices)
    taken = set()
    for device in devices:
        displaced = device.id in taken or (uses[device.id] > 1 and device.has_reason("missing"))
        unique = replace(device, id=f"{device.id}-{device.vendor}") if displaced else device
        taken.add(unique.id)
        yield unique
