"""A merge's work grows in step with the node. Calls are counted, since time is not steady."""

import cProfile
import pstats
from decimal import Decimal

from nodetally.facts.host import HostFacts, Machine
from nodetally.facts.marks import Mark, Marks
from nodetally.facts.stored import State
from nodetally.facts.vendors import Answer, VendorReport
from nodetally.merge.inputs import Inputs
from nodetally.merge.snapshot import merge
from nodetally.settings import Settings
from nodetally_probes.api import DeviceReport, Identity, Listing, ProbeState
from nodetally_probes.api.pci import Function

NOW = 1000.0


def calls_with_cordons(count):
    names = [(f"0000:{number:02x}:00.0", f"GPU-{number}") for number in range(count)]
    cards = tuple(Function(address, 0x10DE, 1, 0x302, driver="nvidia") for address, _ in names)
    answers = tuple(
        Answer(DeviceReport(Identity(uuid=uuid, pci_address=address, index=index)), NOW)
        for index, (address, uuid) in enumerate(names)
    )
    listing = Listing(tuple(map(str, range(count))))
    report = VendorReport(ProbeState.OK, listing=listing, answers=answers, taken_at=NOW, bus=cards)
    machine = Machine({}, "boot", 8, 100)
    host = HostFacts("node", machine, Decimal(8), 100, bus_readable=True, cards={"nvidia": cards})
    marks = Marks(tuple(Mark("cordon", uuid, address, uuid) for address, uuid in names))
    inputs = Inputs(Settings(), {}, host, {"nvidia": report}, NOW, marks=marks)
    first = merge(State(), {}, inputs)
    with cProfile.Profile() as profile:
        node = merge(first.state, first.card_states, inputs).node
    assert all(device.has_reason("cordoned") for device in node.devices)
    return pstats.Stats(profile).total_calls


def test_ten_times_the_cordoned_cards_cost_ten_times_the_calls():
    assert calls_with_cordons(80) < 11 * calls_with_cordons(8)
