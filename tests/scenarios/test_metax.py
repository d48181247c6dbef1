import zipfile

import pytest

from rig.host import C500_BYTES, GIB
from rig.libraries import SOURCES

SDK = (SOURCES / "pymxsml/mxsml_extension.py").read_text()
NOT_CONFIGURED = {"NODETALLY_PROBES__METAX__LIBRARY": ""}
# A package that shows us no library, and has only the five calls that Ray makes.
RAYS_FIVE = """
class MXSMLEXError(Exception):
    value = 999
def mxSmlExInit(): pass
def mxSmlExShutdown(): pass
def mxSmlExDeviceGetCount(): return 2
def mxSmlExDeviceGetHandleByIndex(index): return index
def mxSmlExDeviceGetName(handle): return b"MXC550"
"""


def make_wheel(folder, source, version="2.2.10"):
    folder.mkdir(exist_ok=True)
    with zipfile.ZipFile(file := folder / f"pymxsml-{version}-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pymxsml/__init__.py", "")
        wheel.writestr("pymxsml/mxsml_extension.py", source)
    return file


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
        "clock_max_hertz": 1_600_000_000,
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
def test_the_sdk_names_the_cards_and_the_base_api_reads_them(host, show, setting):
    cards = host.add_metax(2)
    wheel = make_wheel(host.folder / "sdk", SDK)
    make_wheel(wheel.parent, "raise ImportError('an older wheel')", version="2.2.9")

    view = show(probes__metax__pymxsml=wheel if setting == "wheel" else wheel.parent)

    assert view.gpus == (2, 2)
    for card in cards:
        found = [view[card][key] for key in ("type", "uuid", "memory_bytes", "driver_version")]
        assert found == ["MXC500", card.uuid, C500_BYTES, "3.6.11"]
    # With one misspelt name, our own binding would take over and the package would log nothing.
    assert {symbol for _, symbol in host.mxsml.calls("package")} >= {
        "mxSmlExInit",
        "mxSmlExSystemGetDriverVersion",
        "mxSmlExDeviceGetCount",
        "mxSmlExGetDeviceHandleByIndex",
        "mxSmlExDeviceGetName",
        "mxSmlExDeviceGetUUID",
        "mxSmlExDeviceGetPciInfo",
    }


def test_the_sdks_errors_cost_one_card(host, show):
    lost, garbled, good = host.add_metax(3)
    lost.fail(1)
    garbled.set(name="MX\udcff")

    view = show(probes__metax__pymxsml=SOURCES)

    assert (view.offered, view.codes(lost)) == ({garbled.id, good.id}, ["lost"])


@pytest.mark.parametrize(
    "name", ["mxSmlExDeviceGetCount", "mxSmlExDeviceGetHandleByIndex", "MXSMLEXError"]
)
def test_our_binding_takes_over_from_a_package_that_lacks_a_name(host, show, name):
    (card,) = host.add_metax()

    view = show(probes__metax__pymxsml=make_wheel(host.folder / "sdk", f"{SDK}\ndel {name}"))

    assert (view.gpus, view[card]["uuid"], view[card]["type"]) == ((1, 1), card.uuid, "MXC500")


@pytest.mark.parametrize(
    "symbols",
    [
        ("mxSmlExInit", "mxSmlExShutdown", "mxSmlExDeviceGetCount", "mxSmlExDeviceGetName"),
        ("mxSmlExGetDeviceHandleByIndex", "mxSmlExSystemGetDriverVersion"),
        ("mxSmlGetDeviceInfo",),
    ],
)
def test_a_library_that_lacks_functions_still_gives_its_cards(host, show, symbols):
    cards = host.add_metax(2)
    host.mxsml.drop_symbols(*symbols)

    view = show(probes__metax__pymxsml=SOURCES)

    assert (view.offered, view.gpus) == ({card.id for card in cards}, (2, 2))
    assert [(view[c]["type"], view[c]["index"]) for c in cards] == [("MXC500", 0), ("MXC500", 1)]


def test_a_library_that_only_the_package_finds_gives_readings_too(host, show):
    (card,) = host.add_metax()
    elsewhere = host.mxsml.file.rename(host.folder / "libmxsml.so")
    env = NOT_CONFIGURED | {"FAKE_MXSML_IN_OPT": str(elsewhere)}

    view = show(env=env, probes__metax__pymxsml=SOURCES)

    assert (view.gpus, view[card]["memory_bytes"]) == ((1, 1), C500_BYTES)


def test_a_package_with_only_rays_five_calls_still_counts(host, show, monkeypatch):
    cards = host.add_metax(2)
    host.mxsml.uninstall()
    monkeypatch.syspath_prepend(make_wheel(host.folder / "sdk", RAYS_FIVE))

    view = show(env=NOT_CONFIGURED)

    assert view.offered == {card.id for card in cards}
    assert view.capacity["accelerator_type:MXC550"] == 1


def test_the_library_is_found_on_the_loaders_path(host, show):
    host.add_metax()

    assert show(env=NOT_CONFIGURED).gpus == (1, 1)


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


def test_ports_are_numbered_from_one(host, show):
    (card,) = host.add_metax(links=7, links_down=0b1000001)

    assert "(MetaXLink 1, 7)" in show()[card]["reasons"][0]["message"]


def add_sliced(host):
    (card,) = host.add_metax(sgpu=1)
    return card, [card.add_part(f"sgpu{n}", memory=16 * GIB, compute=25) for n in range(2)]


def test_a_slice_that_is_offline_is_withheld_alone(host, show):
    card, (offline, _) = add_sliced(host)
    offline.set(online=0)

    view = show()

    assert (view.offered, view.gpus) == ({f"{card.id}-sgpu1"}, (1, 2))
    assert view.codes(f"{card.id}-sgpu0") == ["unavailable"]


def test_a_card_that_may_be_sliced_is_not_offered_whole_on_a_guess(host, show):
    card, _ = add_sliced(host)
    card.fail(4, "mxSmlGetSgpuToggle")

    view = show()

    assert (view.offered, view.codes(card)) == (set(), ["read_failed"])


def test_where_no_card_is_split_the_same_failure_costs_nothing(host, show):
    (card,) = host.add_metax()
    card.fail(4, "mxSmlGetSgpuToggle").fail(8, "mxSmlGetDeviceDieCount")

    assert show().gpus == (1, 1)


def test_queries_that_fail_or_are_denied_change_neither_faults_nor_slices(host, serve):
    state = dict(unavailable="hung", throttle=0x108, links=7, links_down=1)
    failing, denied = host.add_metax(2, **state)
    sliced, _ = add_sliced(host)
    daemon = serve(recovery_polls=0)
    before = daemon.settled()
    faults = {"unavailable", "thermal_slowdown", "power_brake", "link_down"}

    for query in ("DeviceState", "CurrentClocksThrottleReason", "MetaXLinkPortState"):
        failing.fail(4, f"mxSmlGet{query}")
        denied.fail(8, f"mxSmlGet{query}")
    for query in ("SgpuMemory", "SgpuInfo", "SgpuToggle"):
        sliced.fail(4, f"mxSmlGet{query}")

    def unchanged(view):
        standing = all(faults <= set(view.codes(card)) for card in (failing, denied))
        return standing and view.capacity == before.capacity and view.offered == before.offered

    view = daemon.after_polls(3, "metax", unchanged)
    assert view[f"{sliced.id}-sgpu0"]["readings"]["memory_free_bytes"] is None
    failing.set(unavailable=None, throttle=0, links_down=0).repair()
    daemon.until(lambda view: view.codes(failing) == [])


def test_a_mask_may_name_cards_by_socket_which_is_not_their_index(host, show):
    cards = [host.add_metax(socket=socket)[0] for socket in (2, 0, 5)]

    assert show(env={"MACA_VISIBLE_DEVICES": "S0,s5"}).offered == {cards[1].id, cards[2].id}
