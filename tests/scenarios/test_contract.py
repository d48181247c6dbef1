"""What must hold for every probe. A new vendor adds one line to `rig.vendors.FIXTURES`."""

import json

import pytest

from nodetally_probes.vendors import all_vendors
from rig.daemon import codes
from rig.vendors import FIXTURES

pytestmark = pytest.mark.parametrize("name", all_vendors())


def test_two_cards_are_reported_whole_and_the_same_each_time(host, show, name):
    fixture = FIXTURES[name]
    ids = fixture.install(host, 2)

    view = show()

    offered = [view[id] for id in sorted(view.offered)]
    assert (view.state(name), {device["pci_address"] for device in offered}) == ("ok", set(ids))
    assert view.allocatable[fixture.resource] == view.capacity[fixture.resource] == len(offered)
    assert sorted(device["index"] for device in offered) == list(range(2 * fixture.units))
    for device in offered:
        assert (device["health"], device["vendor"], device["type"]) == (
            "healthy",
            fixture.vendor,
            fixture.type,
        )
        assert ("bus_only" in codes(device)) == (set(device["readings"].values()) == {None})
    assert view.probes[name]["discarded"] == 0
    assert {probe["state"] for key, probe in view.probes.items() if key != name} == {"no_hardware"}
    assert show().resources == view.resources


@pytest.mark.long
def test_the_variable_that_fit_gives_shows_the_device_that_it_names(host, show, cli, name):
    fixture = FIXTURES[name]
    first, _ = fixture.install(host, 2)

    answer = json.loads(
        cli("fit", "--json", "--resource", fixture.resource, "--exclude", first).stdout
    )
    view = show(env=answer["env"])

    assert next(iter(answer["env"])) == fixture.variable
    assert (view.offered, view.capacity[fixture.resource]) == (
        set(answer["devices"]),
        2 * fixture.units,
    )


@pytest.mark.long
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
