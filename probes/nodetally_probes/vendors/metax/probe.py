"""MetaX GPUs: counted and named by the extension API, as Ray does, and read by the base API."""

import contextlib
import ctypes
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from nodetally_probes import taps
from nodetally_probes.api import (
    Condition,
    DeviceError,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    Notify,
    Options,
    Probe,
    ProbeError,
    ProbeState,
)
from nodetally_probes.api.pci import parse_address
from nodetally_probes.api.report import MAX_SLOTS
from nodetally_probes.linux import native, pci, pcie
from nodetally_probes.vendors.metax import base, extension, partitions, sensors
from nodetally_probes.vendors.metax.extension import Extension, ExtensionCall, ExtensionError

_LIBRARY_PATHS = (
    "/opt/mxdriver/lib/libmxsml.so",
    "/opt/maca/lib/libmxsml.so",
    "/opt/mxn100/lib/libmxsml.so",
    "libmxsml.so",
    "libmxsml.so.2",
)
_INIT_STATES = {
    base.NO_DEVICE: ProbeState.DRIVER_NOT_LOADED,
    base.PERMISSION_DENIED: ProbeState.ACCESS_DENIED,
}
# The extension API has NVML's codes.
_EXTENSION_STATES = {
    4: ProbeState.ACCESS_DENIED,
    9: ProbeState.DRIVER_NOT_LOADED,
    12: ProbeState.NO_LIBRARY,
    18: ProbeState.VERSION_MISMATCH,
}
_NO_PERMISSION, _GPU_IS_LOST = 4, 15
_BIOS = 0
# The ECC query can take over a second, so it gets at most this share of the worker's time.
_ECC_DUTY = 1 / 50


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """Hold libmxsml open."""
    package, real = (None, None) if taps.current.is_replay else _find_sdk(options)
    api, library = Extension(package, real), taps.current.library(real)
    # The extension API's init succeeds even without a driver. Only the base API's init fails then.
    if code := base.call(library, "mxSmlInit"):
        raise ProbeError(_INIT_STATES.get(code, ProbeState.FAILED), f"mxSmlInit returned {code}")
    _whole(api, ExtensionCall.INIT)
    try:
        yield _Mxsml(options, library, api)
    finally:
        with contextlib.suppress(ExtensionError):
            api.call(ExtensionCall.SHUTDOWN)


def _find_sdk(options: Options) -> tuple[Any, ctypes.CDLL | None]:
    """The package and the library, of which one may be None. Raises ProbeError."""
    configured = options.settings.get("library")
    # In a container that was given no SDK, the host's may be below its root.
    on_host = (str(options.root / path[1:]) for path in _LIBRARY_PATHS if path.startswith("/"))
    usual = dict.fromkeys((*_LIBRARY_PATHS, *filter(os.path.exists, on_host)))
    library, failures = _load((configured,) if configured else tuple(usual))
    not_found = ProbeError(ProbeState.NO_LIBRARY, f"libmxsml cannot be loaded: {failures}")
    if library is None and configured:
        raise not_found
    package = extension.import_package(options.settings.get("pymxsml"))
    if library is None:
        if package is None:
            raise not_found
        # The package searches more places than we do, and keeps the library that it finds.
        _whole(Extension(package, None), ExtensionCall.INIT)
        library = getattr(package, "mxSmlExLib", None)
    return package, library


def _load(paths: tuple[str, ...]) -> tuple[ctypes.CDLL | None, str]:
    failures = []
    for path in paths:
        try:
            return ctypes.CDLL(path), ""
        except OSError as error:
            failures.append(path if str(error).startswith(f"{path}: cannot open") else str(error))
    return None, f"tried {', '.join(failures)}"


def _whole(api: Extension, function: ExtensionCall) -> Any:
    """Call a function whose failure is the whole library's."""
    try:
        return api.call(function)
    except ExtensionError as error:
        state = _EXTENSION_STATES.get(error.code or 0, ProbeState.FAILED)
        raise ProbeError(state, str(error)) from None


class _Mxsml:
    def __init__(self, options: Options, library: ctypes.CDLL | None, api: Extension) -> None:
        self._options = options
        self._library = library
        self._api = api
        self._path = native.loaded_path("libmxsml")
        self._slots: tuple[str, ...] = ()
        self._base_ids: dict[str | None, int] = {}
        self._layouts: dict[int, partitions.Layout] = {}
        self._sockets: dict[int, int] = {}
        self._boards: dict[int, tuple[str | None, str | None]] = {}
        self._top_clocks: dict[int, int | None] = {}
        self._this_round: dict[int, tuple[str, DeviceReport]] = {}
        self._ecc: dict[int, tuple[float, dict[str, Any]]] = {}

    def slots(self) -> tuple[str, ...]:
        if (count := _whole(self._api, ExtensionCall.COUNT)) is None:
            # The two APIs count alike unless a card is split.
            count = base.call(self._library, "mxSmlGetDeviceCount")
        if count is None:
            raise ProbeError(ProbeState.NO_LIBRARY, "the SDK has no function that counts devices")
        if not 0 <= count <= MAX_SLOTS:
            raise ProbeError(ProbeState.FAILED, f"libmxsml claims {count} devices")
        if count != len(self._slots):
            self._slots = tuple(map(str, range(count)))
            self._base_ids, self._layouts, self._sockets, self._boards = {}, {}, {}, {}
            self._top_clocks = {}
        return self._slots

    def listing(self) -> Listing:
        self._this_round = {}
        return Listing(
            self.slots(),
            driver_version=native.text(self._optional(ExtensionCall.DRIVER_VERSION)),
            runtime_version=native.text(base.string(self._library, "mxSmlGetMacaVersion")),
            library=self._path,
            stamp=native.file_stamp(self._path),
        )

    def _optional(self, function: ExtensionCall, *arguments: object) -> Any:
        try:
            return self._api.call(function, *arguments)
        except ExtensionError as error:
            if arguments and error.code == _GPU_IS_LOST:
                raise DeviceError(Finding.LOST, str(error)) from None
        return None

    def identify(self, slot: str) -> Identity:
        try:
            handle = self._api.call(ExtensionCall.HANDLE, int(slot))
        except ExtensionError as error:
            finding = Finding.ACCESS_DENIED if error.code == _NO_PERMISSION else Finding.LOST
            raise DeviceError(finding, str(error)) from None
        if handle is None:
            return Identity(index=int(slot))
        address = None
        with contextlib.suppress(UnicodeDecodeError):
            bus_id = getattr(self._optional(ExtensionCall.PCI_INFO, handle), "busId", None)
            address = parse_address(native.text(bus_id) or "")
        return Identity(
            uuid=native.text(self._optional(ExtensionCall.UUID, handle)),
            pci_address=address,
            product=native.text(self._optional(ExtensionCall.NAME, handle)),
            index=int(slot),
            device_files=self._files(address),
        )

    def _files(self, address: str | None) -> tuple[str, ...]:
        return pci.render_nodes(self._options.root, address) if address else ()

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        count = base.call(self._library, "mxSmlGetDeviceCount")
        if count is None or not hasattr(self._library, "mxSmlGetDeviceInfo"):
            # All readings come from the base API, where the card cannot be found without these.
            return DeviceReport(identity, unchecked=sensors.FINDINGS)
        card, identity = self._find(identity, min(count, MAX_SLOTS))
        layout = partitions.Layout(surely_whole=count == len(self._slots))
        layout = self._layouts.setdefault(card.device_id, layout)
        # Each die or slice has a slot. The first slot reads the whole card, and the other slots
        # repeat its report.
        first, report = self._this_round.get(card.device_id, (slot, None))
        if report is None or first == slot:
            report = self._read_card(card, layout, identity, int(slot))
            self._this_round[card.device_id] = slot, report
        return report

    def _find(self, identity: Identity, count: int) -> tuple[base.MetaxCard, Identity]:
        """The device in the base API, which may use other ids, and its completed identity."""
        address, uuid = identity.pci_address, identity.uuid
        # The likeliest id comes first, so that no other card, which may be hung, is touched.
        by_index = (identity.index or 0) * count // len(self._slots)
        guess = self._base_ids.get(address, by_index) if address else by_index
        taken = {number for known, number in self._base_ids.items() if known != address}
        for number in sorted(range(count), key=lambda n: (n != guess, n in taken, abs(n - guess))):
            info = base.DeviceInfo()
            if base.call(self._library, "mxSmlGetDeviceInfo", number, ctypes.byref(info)):
                continue
            found = parse_address(native.text(info.address) or "")
            if found == address if address else uuid in (None, native.text(info.uuid)):
                self._base_ids[found] = number
                return base.MetaxCard(self._library, number), replace(
                    identity,
                    pci_address=found,
                    product=identity.product or native.text(info.name),
                    device_files=identity.device_files or self._files(found),
                )
        raise DeviceError(Finding.READ_FAILED, "the base API does not know the device")

    def _read_card(
        self, card: base.MetaxCard, layout: partitions.Layout, identity: Identity, index: int
    ) -> DeviceReport:
        conditions = sensors.availability(card)
        readings = sensors.memory(card.get("MemoryInfo", base.Memory))
        if self._options.sensors:
            readings |= sensors.read(card)
        # The library has no code for a lost card: everything just fails.
        if card.errors and not conditions and all(value is None for value in readings.values()):
            raise DeviceError(Finding.READ_FAILED, f"every reading failed: {card.errors[-1]}")
        link, best = card.get("PcieInfo", base.PcieInfo), card.get("PcieMaxLinkInfo", base.PcieInfo)
        readings["pcie_link_generation"] = sensors.pcie_generation(link)
        wiring = pcie.link(self._options.root, identity.pci_address)
        readings["pcie_link_generation_max"] = wiring.fastest(sensors.pcie_generation(best))
        width = None if link is None else link.width
        readings |= wiring.widths(wiring.width_on_bus(), width)
        readings |= self._ecc_counts(card)
        if self._options.sensors:
            readings["clock_max_hertz"] = self._top_clock(card)
        readings["links_up"], link_conditions = sensors.links(card)
        throttle = sensors.throttle_reasons(card)
        conditions += link_conditions + sensors.slowdowns(throttle or ())
        parts = layout.read(card)
        serial, firmware = self._board(card)
        identity = replace(identity, serial=serial, firmware_version=firmware)
        if (socket := self._socket(card)) is not None:
            identity = replace(identity, socket_id=socket, slot=f"socket {socket}")
        denied = set(card.denied)
        users = sensors.processes(card, identity.pci_address)
        # Unless the processes are to be listed, a refusal is not worth a reason on the device.
        if denied := card.denied if self._options.processes else denied:
            conditions.append(Condition(Finding.PERMISSION_LIMITED, ", ".join(sorted(denied))))
        return DeviceReport(
            identity
            if parts is None
            else replace(identity, uuid=self._card_uuid(card), index=None),
            readings,
            tuple(conditions),
            unchecked=sensors.unchecked(card, throttle),
            throttle_reasons=throttle,
            processes=users if self._options.processes else None,
            in_use=None if users is None else bool(users),
            partitions=None if parts is None else tuple(self._number(parts, index)),
            unreadable_fields=len(card.errors),
        )

    def _top_clock(self, card: base.MetaxCard) -> int | None:
        """The highest clock. It never changes, so it is asked only until the library answers."""
        if card.device_id in self._top_clocks:
            return self._top_clocks[card.device_id]
        errors, top = len(card.errors), sensors.top_clock(card)
        if len(card.errors) == errors:
            self._top_clocks[card.device_id] = top
        return top

    def _socket(self, card: base.MetaxCard) -> int | None:
        """A card keeps its socket, so the first answer stands."""
        known = self._sockets.get(card.device_id)
        if known is None and (topology := card.get("MetaXLinkTopo", base.Topology)) is not None:
            known = self._sockets[card.device_id] = topology.socket_id
        return known

    def _board(self, card: base.MetaxCard) -> tuple[str | None, str | None]:
        """The serial and the firmware's version, asked again until the library gives either."""
        if not any(self._boards.get(number := card.device_id, ())):
            self._boards[number] = (
                native.stamped(base.string(self._library, "mxSmlGetBoardSerial", number)),
                native.stamped(base.string(self._library, "mxSmlGetDeviceVersion", number, _BIOS)),
            )
        return self._boards[number]

    def _card_uuid(self, card: base.MetaxCard) -> str | None:
        info = card.get("DeviceInfo", base.DeviceInfo)
        return None if info is None else native.text(info.uuid)

    def _number(self, parts: list[DeviceReport], first: int) -> Iterator[DeviceReport]:
        """Give each part the index and UUID by which the runtime knows it."""
        for index, part in enumerate(parts, first):
            listed = self.identify(str(index)) if index < len(self._slots) else Identity()
            uuid = part.identity.uuid or listed.uuid
            yield replace(part, identity=replace(part.identity, index=listed.index, uuid=uuid))

    def _ecc_counts(self, card: base.MetaxCard) -> dict[str, Any]:
        began = time.monotonic()
        due, counts = self._ecc.get(card.device_id, (began, {}))
        if began >= due:
            counts = sensors.ecc(card)
            self._ecc[card.device_id] = (began + (time.monotonic() - began) / _ECC_DUTY, counts)
        return counts
