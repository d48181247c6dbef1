"""What must hold for every probe. A new vendor adds one line to `rig.vendors.FIXTURES`."""

import pytest

from nodetally_probes.vendors import VENDORS
from rig.vendors import FIXTURES

pytestmark = pytest.mark.parametrize("name", VENDORS)


def test_two_cards_are_reported_whole_and_the_same_each_time(host, show, name):
    fixture = FIXTURES[name]
    ids = fixture.install(host, 2)

    view = show()

    assert (view.state(name), view.offered) == ("ok", set(ids))
    assert (
        view.allocatable[fixture.resource] == view.capacity[fixture.resource] == 2 * fixture.units
    )
    assert [view[id]["index"] for id in ids] == [0, 1]
    for id in ids:
        assert (view[id]["health"], view[id]["pci_address"]) == ("healthy", id)
        assert (view[id]["vendor"], view[id]["type"]) == (fixture.vendor, fixture.type)
    assert view.probes[name]["discarded"] == 0
    assert {probe["state"] for key, probe in view.probes.items() if key != name} == {"no_hardware"}
    assert show().resources == view.resources


def test_its_visibility_variable_limits_allocatable_alone(host, show, name):
    fixture = FIXTURES[name]
    fixture.install(host, 2)

    view = show(env={fixture.variable: ""} if fixture.variable else {})

    assert view.allocatable[fixture.resource] == (0 if fixture.variable else 2 * fixture.units)
    assert view.capacity[fixture.resource] == 2 * fixture.units


def test_cards_without_a_driver_are_capacity_with_a_reason_and_no_readings(host, show, cli, name):
    fixture = FIXTURES[name]
    ids = fixture.install(host, 2)
    for id in ids:
        host.bind(id, None)
    for library in (host.nvml, host.mxsml):
        library.file.unlink(missing_ok=True)

    view = show()

    assert (view.offered, view.capacity[fixture.resource]) == (set(), 2 * fixture.units)
    for id in ids:
        assert view[id]["reasons"][0]["remedy"]
        assert set(view[id]["readings"].values()) == {None}
    assert cli("check").exit_code == 1
