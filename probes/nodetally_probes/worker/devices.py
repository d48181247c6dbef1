"""The devices of an open probe: identifying each slot, and reading it without waking it."""

from collections.abc import Callable

from nodetally_probes.api import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Options,
    Probe,
    ProbeError,
    Vendor,
)
from nodetally_probes.api.probe import Library, Listener
from nodetally_probes.linux import pci
from nodetally_probes.linux.processes import in_doubt, sees_all_processes, with_owners
from nodetally_probes.linux.shortage import is_shortage, require_spare_descriptors
from nodetally_probes.worker import protocol


class RenumberedError(Exception):
    """The library's slots no longer mean the devices that they did."""


class Slots:
    """What a worker remembers of its probe from poll to poll."""

    def __init__(
        self,
        vendor: Vendor,
        probe: Probe,
        options: Options,
        send: Callable[[protocol.Message], None],
    ) -> None:
        self._probe = probe
        self._root = options.root
        self._sees_all_processes = sees_all_processes(options)
        self._vendor = vendor
        self._send = send
        self._recount = probe.slots if isinstance(probe, Library) else None
        self._listen = probe.listen if options.events and isinstance(probe, Listener) else None
        self._slots: tuple[str, ...] = ()
        self._identities: dict[str, Identity] = {}
        self._may_sleep: dict[str, Identity] = {}
        # The results of `identify` requests, so that the read that follows need not ask again.
        self._identified: dict[str, Identity] = {}
        self._unheard: dict[str, str | None] = {}

    @property
    def listens(self) -> bool:
        """Whether this worker announces its devices' events."""
        return self._listen is not None

    def answer(self, request: protocol.Request) -> protocol.Reply:
        """Raises RenumberedError, or whatever concerns the library or the worker as a whole."""
        if request.action == "list":
            return protocol.Listed(self._list())
        if request.action == "recount" or request.recount:
            self._check_numbering()
        if (slot := request.slot) is None:
            return protocol.Done(None)
        try:
            if request.action == "identify":
                self._identified[slot] = self._identify(slot)
                return protocol.Done(slot)
            report = self._read(slot, request.wake)
        except (Exception, SystemExit) as error:  # The isolation boundary: it costs this device.
            if isinstance(error, ProbeError | RenumberedError) or is_shortage(error):
                raise
            require_spare_descriptors()
            # When a card leaves the list, the last index fails though its device is well.
            self._check_numbering()
            report = DeviceReport(self._identities.get(slot, Identity()), {}, (_explain(error),))
            return protocol.Answered(slot, report, failed=True)
        return protocol.Answered(slot, report, unheard=self._unheard.get(slot))

    def _list(self) -> Listing:
        listing = self._probe.listing()
        if listing.slots != self._slots:
            self._slots, self._identities, self._may_sleep = listing.slots, {}, {}
        return listing

    def _check_numbering(self) -> None:
        if self._recount and self._recount() != self._slots:
            raise RenumberedError

    def _identify(self, slot: str) -> Identity:
        """Identify the device in a slot, and listen to its events."""
        identity, known = self._probe.identify(slot), self._identities.get(slot)
        if identity.contradicts(known):
            raise RenumberedError
        if identity != known:
            self._identities[slot] = identity
            self._send(protocol.Identified(slot, identity))
        if self._listen:
            self._unheard[slot] = self._listen(slot, identity)
        return identity

    def _read(self, slot: str, wake: bool) -> DeviceReport:
        identity = self._identified.pop(slot, None)
        if self._recount is None:
            # Sysfs names a device without waking it. A library cannot, so it wakes and reads each
            # device once before letting it sleep.
            identity = self._may_sleep[slot] = self._identify(slot)
        known = self._may_sleep.get(slot)
        if known and not wake and self._is_asleep(known):
            return DeviceReport(known, conditions=protocol.ASLEEP)
        identity = identity or self._identify(slot)
        report = with_owners(self._probe.read(slot, identity), self._root)
        self._may_sleep[slot] = identity
        return report if self._sees_all_processes else in_doubt(report)

    def _is_asleep(self, identity: Identity) -> bool:
        if identity.pci_address is None or not pci.is_asleep(self._root, identity.pci_address):
            return False
        # A card without its driver is suspended too, and no job would wake it.
        function = pci.read_function(self._root, identity.pci_address)
        return function is not None and self._vendor.is_driven(function)


def _explain(error: BaseException) -> Condition:
    if isinstance(error, DeviceError):
        return Condition(error.finding, str(error))
    return Condition(Finding.READ_FAILED, f"{type(error).__name__}: {error}")
