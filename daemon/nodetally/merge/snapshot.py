"""The merge itself: a pure function from the last snapshot and the inputs to the next."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from nodetally import rules
from nodetally.api import Device, Health, Node, Port, ProbeStatus
from nodetally.api.quantity import plain
from nodetally.facts.faults import FAILURE, READING
from nodetally.facts.stored import KnownCard, State
from nodetally.merge import stored
from nodetally.merge.baseline import BASELINE, compare
from nodetally.merge.cards import Card, Presence
from nodetally.merge.cordons import apply_cordons, cordons_of, in_force
from nodetally.merge.devices import devices_of, unknown_accelerator, with_pods
from nodetally.merge.episodes import EpisodeCounter, is_working
from nodetally.merge.events import EventCounter
from nodetally.merge.exclusions import exclusion_warnings
from nodetally.merge.faults import Faults
from nodetally.merge.findings import siblings_among
from nodetally.merge.health import assess
from nodetally.merge.inputs import CardState, Inputs, Snapshot
from nodetally.merge.inventory import take_inventory
from nodetally.merge.kernel_log import apply_log
from nodetally.merge.node import node_causes
from nodetally.merge.pace import peers_of, samples_of
from nodetally.merge.ports import PORTS, assess_ports
from nodetally.merge.probes import probe_status
from nodetally.merge.remedies import filled, with_remedies
from nodetally.merge.resources import resource_map
from nodetally.offers.totals import on_offer
from nodetally.rules.faults import REPEAT_DAYS, REPEATS
from nodetally.rules.reasons import Cause, apply_rules, reason_for, withhold
from nodetally.verdicts import judged
from nodetally_probes.api import ProbeState
from nodetally_probes.vendors import all_vendors


def merge(state: State, card_states: Mapping[str, CardState], inputs: Inputs) -> Snapshot:
    """`state` and `card_states` come from the last snapshot; at the start, `state` is from disk."""
    card_states = dict(card_states)
    state, faults = stored.still_valid(state, inputs)
    faults.expire(inputs.now)
    counter = EventCounter(card_states, faults, inputs)
    state, cleared = stored.carry_out_clears(state, faults, counter, inputs)
    state = apply_log(state, faults, counter, inputs)
    ports = assess_ports(state.ports, inputs)
    episodes = EpisodeCounter(state.episodes, inputs)
    vendors = _Vendors(inputs, card_states, faults, counter, episodes, dict(state.most_links_up))
    # The stored cards of a vendor that we lack, such as a broken plug-in's, are kept.
    known = [card for card in state.cards if card.vendor not in inputs.reports]
    for name in inputs.reports:
        cards, remembered = _inventory(name, state.cards, card_states, cleared, inputs)
        known += remembered
        vendors.add(name, cards)

    off = compare(inputs.settings.baseline, vendors.devices, vendors.probes, ports)
    own = node_causes(faults, {PORTS: ports.findings, BASELINE: off}, inputs)
    node = _node(vendors.devices, vendors.probes, own, ports.ports, inputs)
    keys = {card.uuid or card.id for card in known}
    state = replace(
        state,
        cards=tuple(known),
        # A card that has left for good takes along what was read from it.
        faults=tuple(
            f for f in faults.all() if f.source not in (READING, FAILURE) or f.subject in keys
        ),
        ports=ports.known,
        most_links_up=vendors.most_links_up,
        episodes=episodes.all(keys),
    )
    lapses = (inputs.now + mark.until - inputs.epoch for mark in in_force(inputs) if mark.until)
    expires_at = min(
        [faults.expires_at(), ports.expires_at, episodes.expires_at(), *lapses, *vendors.expiries]
    )
    return Snapshot(node, expires_at, state, card_states, tuple(counter.announcements))


@dataclass
class _Vendors:
    """Gathers each vendor's probe and devices, and moves its cards' past along."""

    inputs: Inputs
    card_states: dict[str, CardState]
    faults: Faults
    counter: EventCounter
    episodes: EpisodeCounter
    most_links_up: dict[str, int]
    devices: list[Device] = field(default_factory=list)
    probes: list[ProbeStatus] = field(default_factory=list)
    expiries: list[float] = field(default_factory=list)

    def add(self, name: str, cards: Sequence[Card]) -> None:
        inputs, vendor, report = self.inputs, all_vendors()[name], self.inputs.reports[name]
        has_answered = report.state is not ProbeState.STARTING
        for card in cards:
            # The log names an address. Until the library answers, the card there may be a new one.
            if card.key != card.id and (card.answer or has_answered):
                self.counter.move(card.id, card.key)
        self.counter.hear(name, cards)
        self.probes.append(probe := probe_status(name, cards, inputs))
        if probe.state is ProbeState.OK:
            self.expiries.append(report.taken_at + inputs.settings.max_age)
        siblings, samples = siblings_among(cards, vendor, has_answered), samples_of(cards, inputs)
        for card in cards:
            key = card.key
            before = self.card_states.get(key, CardState())
            if card.answer and (up := card.answer.report.readings.get("links_up")):
                self.most_links_up[key] = max(up, self.most_links_up.get(key, 0))
            most = self.most_links_up.get(key, 0)
            peers = peers_of(card, samples)
            found = assess(card, probe, before, self.faults, most, siblings, peers, inputs)
            self.card_states[key] = found.card_state
            self.expiries.append(found.expires_at)
            devices = list(devices_of(card, vendor, probe, found, inputs))
            # Without its driver, as on its way to a guest, a card has to start working anew.
            is_driven = card.function is None or vendor.is_driven(card.function)
            has_worked = is_driven and (before.has_worked or is_working(devices))
            if has_worked != found.card_state.has_worked:
                self.card_states[key] = replace(found.card_state, has_worked=has_worked)
            faults = self.episodes.count(key, devices, has_worked and before.has_worked)
            if faults >= REPEATS:
                found.causes[""].append(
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
    devices = [with_pods(with_remedies(d), inputs.assignments) for d in _unique(devices)]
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
    of_sources = (
        *(status.problem for status in inputs.sources.values() if status.problem),
        *inputs.host.problems,
        *inputs.marks.problems,
    )
    node = Node(
        resources=resources,
        scope=settings.scope,
        ceilings=resources.allocatable,
        reserved={name: plain(amount) for name, amount in settings.reserved.items()},
        devices=final,
        probes=tuple(probes),
        warnings=(*inputs.warnings, *of_sources, *of_workers, *unmatched),
        marks=tuple(mark.token for mark in inputs.marks.found),
        cordon_reason="; ".join(cordon.reason for cordon in of_node if cordon.reason),
        cordons=cordons,
        health=own.health or Health.HEALTHY,
        reasons=tuple(filled(reason, reason.subject) for reason in own.reasons),
        kernel_log=inputs.kernel_log,
        ports=ports,
        checks=tuple(inputs.checks.values()),
        enforce=settings.enforce,
        sources=dict(sorted(inputs.sources.items())),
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
