"""When the Kubernetes adapter wants a node closed, and for how long."""

import pytest

from nodetally.api import Node, wire
from nodetally.schedulers.kubernetes.damper import Damper
from nodetally.schedulers.kubernetes.goal import Goals
from nodetally.schedulers.kubernetes.retries import Retries
from rig.vendors import amd


@pytest.fixture
def look(cli):
    return lambda **settings: wire.parse(cli("show", "--json", **settings).stdout.encode(), Node)


def goal(node):
    found = Goals().next(node, "", 0)
    return found.condition.status, found.is_closed


@pytest.mark.parametrize("driver", ["nvidia", "nouveau", None])
def test_a_driver_that_is_absent_or_not_loaded_is_reported_and_not_tainted(host, look, driver):
    host.add_nvidia(2, pci={"driver": driver})
    host.nvml.fail(9)
    assert goal(look()) == ("True", False)

    host.nvml.uninstall()
    assert goal(look()) == ("True", False)


def test_nor_is_a_vendor_without_a_library_while_no_card_has_its_driver(host, look):
    first, second = amd(host, 2)
    host.bind(first, None)
    assert goal(look()) == ("True", True)

    host.bind(second, None)
    assert goal(look()) == ("True", False)


def test_a_fault_from_before_the_driver_went_does_not_keep_the_driver_out(host, serve):
    gone, broken, _ = host.add_nvidia(3)
    broken.set(remap_failed=1)
    daemon = serve()
    daemon.until(lambda view: view.offered)
    gone.unplug()
    view = daemon.until(lambda view: view[gone]["health"] == "missing")
    assert goal(wire.parse(daemon.get("/v1/node").content, Node)) == ("True", True), view

    host.nvml.uninstall()
    daemon.until(lambda view: view.state() == "no_library")

    assert goal(wire.parse(daemon.get("/v1/node").content, Node)) == ("True", False)


def test_a_driver_that_is_there_and_broken_is_tainted(host, look):
    host.add_nvidia()
    host.nvml.fail(18)

    assert goal(look()) == ("True", True)


def test_another_vendors_fault_and_a_cordon_taint_though_a_driver_is_absent(host, look, cli):
    host.add_nvidia()
    host.nvml.uninstall()
    (other,) = host.add_metax()
    assert goal(look()) == ("True", False)

    cli("cordon")
    assert goal(look()) == ("True", True)
    cli("uncordon")
    other.fail(15)
    assert goal(look()) == ("True", True)


def test_a_recovery_is_held_back_longer_each_time_and_forgiven_after_an_hour(host, look):
    (gpu,) = host.add_nvidia()
    fine = look()
    gpu.fail(15)
    faulty, damper, now = look(), Damper(), 0

    def seconds_held():
        nonlocal now
        assert damper.next(faulty, now) is faulty
        began = now = now + 1
        while damper.next(fine, now) is faulty:
            now += 1
        return now - began

    assert [seconds_held() for _ in range(9)] == [0, 0, 10, 20, 40, 80, 160, 300, 300]
    now += 3600
    assert seconds_held() == 0


def test_a_persons_cordons_are_no_flapping(host, look, cli):
    (gpu,) = host.add_nvidia()
    fine = look()
    cli("cordon", gpu.id)
    held, damper = look(), Damper()

    assert all(damper.next(node, 0) is node for node in [held, fine] * 6)


def test_nodes_that_are_refused_together_do_not_come_back_together():
    fleet = [Retries(10) for _ in range(100)]
    for retries in fleet:
        retries.failed(retry_after=60)

    waits = sorted(retries.seconds_left() for retries in fleet)
    assert 50 < waits[0] < 70 < 80 < waits[-1] <= 90


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--taint-key=a.io/b"], "needs --taint"), (["--taint", "--taint-key=a b"], "is not a key")],
)
def test_a_taint_key_that_cannot_be_used_is_refused(cli, flags, cause):
    result = cli("kubernetes", *flags)

    assert (result.exit_code, cause in result.stderr) == (2, True)
