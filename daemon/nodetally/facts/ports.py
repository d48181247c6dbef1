"""What a scan of the network ports hands to the merge."""

from typing import NamedTuple

from nodetally.api import Port
from nodetally.flaps import Flaps


class SeenPort(NamedTuple):
    """A port as it is now."""

    # See `KnownPort.key`.
    key: str
    port: Port
    # The times at which it came back, on the monotonic clock.
    flaps: Flaps = Flaps()
    # Whether it has been watched for so long that no flaps mean that it is calm.
    is_long_watched: bool = True
    # What is wrong with its error counters, and with its adapter's PCIe link. None is not known.
    errors: str | None = None
    pcie: str | None = None


class PortScan(NamedTuple):
    """Every port."""

    ports: tuple[SeenPort, ...]
    # The addresses of known adapters that are out of our sight only because a pod has them.
    lent: frozenset[str] = frozenset()
