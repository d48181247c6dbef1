"""The merge's invariants, over any sequence of buses, reports and clocks."""

from decimal import Decimal

from hypothesis import given, settings
from hypothesis import strategies as st

from nodetally.api import Health
from nodetally.facts.host import HostFacts, Machine
from nodetally.facts.stored import State
from nodetally.facts.vendors import Answer, VendorReport
from nodetally.merge.inputs import Inputs
from nodetally.merge.snapshot import merge
from nodetally.settings import Settings
from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Partition,
    ProbeState,
)
from nodetally_probes.api.pci import Function

NOW = 1000.0
BUSES = {"nvidia": (0x10DE, "1"), "metax": (0x9999, "2")}


@st.composite
def vendors(draw, name):
    pci_vendor, digit = BUSES[name]
    addresses = [f"0000:{digit}{n}:00.0" for n in range(4)]
    cards = tuple(
        Function(
            address,
            pci_vendor,
            1,
            draw(st.sampled_from([0x300, 0x302])),
            driver=draw(st.sampled_from([name, name, None, "vfio-pci"])),
        )
        for address in sorted(draw(st.sets(st.sampled_from(addresses))))
    )
    state = draw(st.sampled_from([ProbeState.OK] * 12 + list(ProbeState)[1:]))
    answers = []
    for index in range(draw(st.integers(0, 4)) if state is ProbeState.OK else 0):
        identity = Identity(
            uuid=draw(st.sampled_from([None, *(f"GPU-{name}{n}" for n in range(5))])),
            pci_address=draw(st.sampled_from([None, *addresses])),
            product=draw(st.sampled_from([None, "NVIDIA A10", "NVIDIA L4"])),
            index=index,
        )
        failed = draw(st.integers(0, 3)) == 0
        slices = [
            DeviceReport(Identity(partition=Partition("s", n, None, "half"))) for n in range(2)
        ]
        report = DeviceReport(
            identity,
            {} if failed else {"temperature_celsius": 30},
            (Condition(Finding.LOST),) if failed else (),
            partitions=None if failed else draw(st.sampled_from([None, None, (), tuple(slices)])),
        )
        answers.append(Answer(report, NOW - draw(st.sampled_from([0, 0, 0, 99])), failed))
    listing = Listing(tuple(map(str, range(len(answers)))))
    return cards, VendorReport(state, "", listing, tuple(answers), NOW, cards)


@st.composite
def situations(draw):
    drawn = {name: draw(vendors(name)) for name in BUSES}
    host = HostFacts(
        "node",
        Machine({}, draw(st.sampled_from("aaab")), 8, 100),
        Decimal(8),
        100,
        container=draw(st.integers(0, 4)) == 0,
        bus_readable=True,
        cards={name: cards for name, (cards, _) in drawn.items()},
    )
    chosen = Settings(limits=draw(st.sampled_from([{}, {"GPU": "400m"}, {"GPU": 3}])))
    return Inputs(chosen, {}, host, {name: report for name, (_, report) in drawn.items()}, NOW)


def run(history):
    state, tracks = State(), {}
    for inputs in history:
        snapshot = merge(state, tracks, inputs)
        state, tracks = snapshot.state, snapshot.card_states
        yield inputs, snapshot


@settings(max_examples=300)
@given(st.lists(situations(), min_size=1, max_size=3))
def test_invariants(history):
    for inputs, snapshot in run(history):
        node = snapshot.node
        by_id = {device.id: device for device in node.devices}
        assert len(by_id) == len(node.devices)
        for cards in inputs.host.cards.values():
            assert {card.address for card in cards} <= by_id.keys()
        for device in node.devices:
            working = device.health in (Health.HEALTHY, Health.DEGRADED)
            assert device.reasons or (device.allocatable and device.health is Health.HEALTHY)
            if device.allocatable:
                assert working and device.in_capacity
                assert inputs.reports[device.vendor].state is ProbeState.OK
            if device.health is Health.UNKNOWN:
                assert set(device.readings.values()) == {None}
            if device.parent and device.in_capacity:
                assert not by_id[device.parent].in_capacity
        counted = [device for device in node.devices if device.in_capacity]
        offered = sum(device.allocatable for device in counted)
        limit = float(inputs.settings.limits.get("GPU", 99))
        assert node.resources.capacity.get("GPU") == (len(counted) or None)
        assert node.resources.allocatable.get("GPU", 0) == min(offered, limit)
        assert node.resources.allocatable.keys() == node.resources.capacity.keys()
        assert sum(group.capacity for group in node.resources.accelerators) == len(counted)


@given(situations(), vendors("metax"))
def test_vendors_never_compete(inputs, other):
    cards, report = other
    host = HostFacts(**vars(inputs.host) | {"cards": {**inputs.host.cards, "metax": cards}})
    changed = Inputs(inputs.settings, {}, host, {**inputs.reports, "metax": report}, NOW)

    def nvidia(inputs):
        return [d for d in merge(State(), {}, inputs).node.devices if d.vendor == "nvidia"]

    assert nvidia(changed) == nvidia(inputs)


@given(situations())
def test_freshness_is_judged_by_the_clock_alone(inputs):
    later = Inputs(**vars(inputs) | {"now": NOW + inputs.settings.max_age})
    (_, first), (_, second) = run([inputs, later])

    assert not any(device.allocatable for device in second.node.devices)
    if any(device.allocatable for device in first.node.devices):
        assert first.expires_at == later.now
