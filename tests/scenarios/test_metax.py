import zipfile

import pytest

from rig.host import C500_BYTES

# Stands in for the SDK's package, with only the five calls that Ray makes.
PACKAGE = """
class MXSMLEXError(Exception):
    value = 999
def mxSmlExInit(): pass
def mxSmlExShutdown(): pass
def mxSmlExDeviceGetCount(): return 2
def mxSmlExGetDeviceHandleByIndex(index): return index
def mxSmlExDeviceGetName(handle): return b"MXC550"
"""
# And one that, like the SDK's, calls whichever library it is handed.
BOUND_PACKAGE = """
import ctypes
from nodetally_probes.metax.extension import Binding
mxSmlExLib = None
MXSMLEXError = Binding.MXSMLEXError
def __getattr__(name): return getattr(Binding(mxSmlExLib), name)
def mxSmlExDeviceGetName(handle): return "MXC550"
"""


def make_wheel(folder, source):
    folder.mkdir()
    with zipfile.ZipFile(folder / "pymxsml-2.2.8-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pymxsml/__init__.py", "")
        wheel.writestr("pymxsml/mxsml_extension.py", source)
    return folder / "pymxsml-2.2.8-py3-none-any.whl"


def test_the_driver_alone_gives_count_type_and_readings(host, show):
    first, second = host.add_metax(2)
    second.set(load=41, hundredths=25, power_mw=57_001, ecc_corrected=3, links=7)

    view = show()

    assert (view.gpus, view.capacity["accelerator_type:MXC500"]) == ((2, 2), 1)
    device = view[second]
    assert (device["uuid"], device["driver_version"]) == (second.uuid, "3.6.11")
    assert {name: value for name, value in device["readings"].items() if value is not None} == {
        "memory_total_bytes": 68719476736,
        "memory_used_bytes": 866123776,
        "memory_free_bytes": 67853352960,
        "utilization_ratio": 0.41,
        "temperature_celsius": 32.25,
        "power_watts": 57.001,
        "power_limit_watts": 350.0,
        "clock_hertz": 1_600_000_000,
        "memory_clock_hertz": 1_800_000_000,
        "ecc_corrected_errors": 3,
        "ecc_uncorrected_errors": 0,
        "pcie_link_generation": 5,
        "pcie_link_generation_max": 5,
        "pcie_link_width": 16,
        "links_up": 7,
    }
    assert view[first]["readings"]["utilization_ratio"] == 0


@pytest.mark.parametrize("setting", ["wheel", "folder"])
def test_the_sdks_wheel_names_the_cards_and_the_base_api_reads_them(host, show, setting):
    cards = host.add_metax(2)
    wheel = make_wheel(host.folder / "sdk", BOUND_PACKAGE)

    view = show(probes__metax__pymxsml=wheel if setting == "wheel" else wheel.parent)

    assert [view[card]["type"] for card in cards] == ["MXC550", "MXC550"]
    assert [view[card]["memory_bytes"] for card in cards] == [C500_BYTES, C500_BYTES]


def test_a_package_with_only_rays_five_calls_still_counts(host, show, monkeypatch):
    cards = host.add_metax(2)
    host.mxsml.uninstall()
    monkeypatch.syspath_prepend(make_wheel(host.folder / "sdk", PACKAGE))

    view = show(env={"NODETALLY_PROBES__METAX__LIBRARY": ""})

    assert view.offered == {card.id for card in cards}
    assert view.capacity["accelerator_type:MXC550"] == 1


def test_the_library_is_found_on_the_loaders_path(host, show):
    host.add_metax()

    assert show(env={"NODETALLY_PROBES__METAX__LIBRARY": ""}).gpus == (1, 1)


@pytest.mark.parametrize("key", ["library", "pymxsml"])
def test_a_configured_path_that_leads_nowhere_is_named(host, show, key):
    host.add_metax()

    view = show(**{f"probes__metax__{key}": "/nowhere/at-all"})

    assert (view.state("metax"), view.gpus) == ("no_library", (0, 1))
    assert "/nowhere/at-all" in view.probes["metax"]["message"]


def test_an_init_that_always_succeeds_does_not_pass_for_zero_cards(host, show):
    for card in host.add_metax(2):
        card.unlist()

    view = show()

    assert (view.state("metax"), view.gpus) == ("driver_not_loaded", (0, 2))


def test_an_older_library_costs_only_the_fields_that_it_lacks(host, show):
    cards = host.add_metax(8)
    host.mxsml.install(old=True)

    view = show()

    assert view.gpus == (8, 8)
    assert view[cards[0]]["readings"]["ecc_corrected_errors"] is None
    assert view[cards[0]]["readings"]["power_watts"] == 57


def test_an_unavailable_card_gives_the_drivers_reason(host, show):
    bad, good = host.add_metax(2)
    bad.set(unavailable="FLR in progress")

    view = show()

    assert (view.offered, view.codes(bad)) == ({good.id}, ["unavailable"])
    assert "FLR in progress" in view[bad]["reasons"][0]["message"]
