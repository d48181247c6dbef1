"""The interface that each vendor's probe implements.

`Vendor.probe` names a function `(options, notify)` whose context manager yields a `Probe`, and
shuts the library down on the way out. Deadlines, retries and logging are the daemon's job.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol, runtime_checkable

from nodetally_probes.api.report import DeviceEvent, DeviceReport, Identity, Listing

Notify = Callable[[DeviceEvent], None]


@dataclass(frozen=True)
class Options:
    """What the daemon tells a worker as it starts it."""

    vendor: str
    host_root: str = "/"
    container: bool = False
    # The vendor's table under `[probes]`.
    settings: Mapping[str, str] = field(default_factory=dict)
    sensors: bool = True
    processes: bool = False
    events: bool = True
    # A device may be hung: touch none until asked for it.
    cautious: bool = False
    # An earlier worker could open the library, so a failure now does not mean that
    # it is not installed.
    worked_before: bool = False
    simulated: bool = False
    profiling: bool = False
    # The polls in one `max_age`. A reading that is reused must be renewed at least so often.
    fresh_polls: int = 1
    # The worker is in a container, and is to make the device files that its library opens.
    copy_device_files: bool = False
    # For a capture: the folder in which the worker writes down its calls and the files it reads.
    tape_folder: str | None = None

    @property
    def root(self) -> Path:
        return Path(self.host_root)


class Probe(Protocol):
    """An open library. Raise `ProbeError` for all of it, `DeviceError` for one device.

    Different devices may be read at once, on different threads. Wrap each call that may block in
    `calls.driver_call`, so that a slow device is not taken for a hung one.
    """

    def listing(self) -> Listing:
        """Name the devices without touching any."""

    def identify(self, slot: str) -> Identity:
        """Identify a slot's device, so that it has a name even if `read` never returns."""

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        """Read one device."""


@runtime_checkable
class Library(Probe, Protocol):
    """A probe whose slots are indexes, which can shift, and whose `identify` wakes a device."""

    def slots(self) -> tuple[str, ...]:
        """The listing's slots alone, which are asked for again as a poll ends."""


@runtime_checkable
class Listener(Probe, Protocol):
    """A probe whose devices announce events between polls."""

    def listen(self, slot: str, identity: Identity) -> str | None:
        """Pass the device's events to `notify` from now on, or return why that has failed.

        It is called after every `identify`, so a failure is tried again in each poll.
        """
