"""One fixture per probe: how to put its cards on a fake host, and what must come of them."""

from collections.abc import Callable
from typing import NamedTuple


class Fixture(NamedTuple):
    # Takes the host and a count; returns the cards' PCI addresses.
    install: Callable
    vendor: str
    resource: str
    type: str | None
    variable: str | None
    units: int = 1


def _nvidia(host, count):
    return [card.id for card in host.add_nvidia(count)]


def _metax(host, count):
    return [card.id for card in host.add_metax(count)]


def _google(host, count):
    return host.add_tpus(count)


FIXTURES = {
    "nvidia": Fixture(_nvidia, "nvidia", "GPU", "H100", "CUDA_VISIBLE_DEVICES"),
    "metax": Fixture(_metax, "metax", "GPU", "MXC500", "CUDA_VISIBLE_DEVICES"),
    "google": Fixture(_google, "google", "TPU", "TPU-V6E", "TPU_VISIBLE_CHIPS"),
}
