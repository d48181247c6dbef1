"""The one place that turns NVML's errors into "no such field", "bad GPU" or "bad library"."""

from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from itertools import zip_longest
from typing import Any, Self, TypeVar

import pynvml

from nodetally_probes import taps
from nodetally_probes.api import DeviceError, Finding, ProbeError, ProbeState, driver_call
from nodetally_probes.api.pci import parse_address
from nodetally_probes.linux import native
from nodetally_probes.vendors.nvidia.rotation import Field, Rotation

_T = TypeVar("_T")


class Code(IntEnum):
    """The return codes that get a treatment of their own."""

    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9
    TIMEOUT = 10
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    VERSION_MISMATCH = 18
    MEMORY = 20
    NO_DATA = 21
    VGPU_ECC_NOT_SUPPORTED = 22
    ARGUMENT_VERSION_MISMATCH = 25
    DEPRECATED = 26
    GPU_NOT_FOUND = 28
    UNKNOWN = 999


LIBRARY_STATES: dict[int, ProbeState] = {
    Code.UNINITIALIZED: ProbeState.FAILED,
    Code.DRIVER_NOT_LOADED: ProbeState.DRIVER_NOT_LOADED,
    Code.LIBRARY_NOT_FOUND: ProbeState.NO_LIBRARY,
    Code.VERSION_MISMATCH: ProbeState.VERSION_MISMATCH,
}
_DEVICE_FINDINGS: dict[int, Finding] = {
    Code.GPU_IS_LOST: Finding.LOST,
    Code.GPU_NOT_FOUND: Finding.LOST,
    Code.RESET_REQUIRED: Finding.RESET_REQUIRED,
    Code.OPERATING_SYSTEM: Finding.ACCESS_DENIED,
}
_NO_SUCH_FIELD = frozenset(
    {
        Code.INVALID_ARGUMENT,
        Code.NOT_SUPPORTED,
        Code.NOT_FOUND,
        Code.FUNCTION_NOT_FOUND,
        Code.NO_DATA,
        Code.VGPU_ECC_NOT_SUPPORTED,
        Code.ARGUMENT_VERSION_MISMATCH,
        Code.DEPRECATED,
    }
)
# These queries may be for root alone. Every GPU would then be denied, so a denial is a note on the
# probe and not a reason on the device.
_PRIVILEGED = (
    "GetSramEccErrorStatus",
    "GetUnrepairableMemoryFlag_v1",
    "GetRepairStatus",
    "GetGridLicensableFeatures",
    "GetComputeMode",
    "GetC2cModeInfoV1",
    "GetSerial",
    "GetBoardPartNumber",
    "GetVbiosVersion",
    "GetModuleId",
    "GetInforomImageVersion",
    "GetEccMode",
    "GetMaxClockInfo",
    "GetPowerManagementDefaultLimit",
)
# The address of a link's far end where that is a switch which this host's bus does not show.
_UNSEEN_SWITCH = "FFFF:FF:FF.0"
# The member of a field value's union, by its value type. Type 0 means a double, but is read as an
# integer: we ask for no doubles, and some drivers leave the type at 0 for the ECC counts and the
# memory's temperature.
_UNION_MEMBERS = ("ullVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def nvml() -> Any:
    """The binding's functions, by way of the tap that a capture or a replay may have put in."""
    return taps.current.library(pynvml, pynvml.NVMLError)


def optional(function: str, *arguments: object) -> Any:
    """Call a function that concerns no device; None if it fails."""
    try:
        with driver_call():
            return getattr(nvml(), function)(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):
        return None


class Gpu:
    """A handle that lasts one poll, and the queries that failed on it."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.errors: list[str] = []
        self.denied: set[str] = set()
        self.rotation = Rotation()
        # What the driver said of each field value in this poll, and the fields that were wanted.
        self._fetched: dict[Field, Any] = {}
        self._wanted: dict[Field, None] = {}

    @classmethod
    def at(cls, index: int) -> Self:
        """Attach the GPU at an index."""
        try:
            with driver_call():
                return cls(nvml().nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            _raise_if_fatal(error)
            denied = error.value == Code.NO_PERMISSION
            finding = Finding.ACCESS_DENIED if denied else Finding.LOST
            raise DeviceError(finding, f"NVML: {error}") from None

    def get(self, query: str, *arguments: object) -> Any:
        """Call `nvmlDevice<query>`; None if that field alone cannot be had."""
        if (function := getattr(nvml(), f"nvmlDevice{query}", None)) is None:
            self.rotation.notes.add(f"this nvidia-ml-py lacks nvmlDevice{query}")
            return None
        return self._call(query, function, *arguments)

    def call_directly(self, query: str, *arguments: object) -> bool:
        """Call the library's own function, past the binding. Returns whether it answered."""
        library = taps.current.library(pynvml.nvmlLib)
        if (function := getattr(library, f"nvmlDevice{query}", None)) is None:
            return False

        def checked(*arguments: object) -> bool:
            if code := function(*arguments):
                raise pynvml.NVMLError(code)
            return True

        return bool(self._call(query, checked, *arguments))

    def _call(self, query: str, function: Callable[..., Any], *arguments: object) -> Any:
        try:
            with driver_call():
                return function(self.handle, *arguments)
        except UnicodeDecodeError:
            self.errors.append(f"{query}: not text")
        except pynvml.NVMLError as error:
            if query in _PRIVILEGED and error.value in (Code.NO_PERMISSION, Code.OPERATING_SYSTEM):
                self.rotation.notes.add(f"nvmlDevice{query} needs more privileges, and is not read")
                return None
            _raise_if_fatal(error)
            if error.value == Code.NO_PERMISSION:
                self.denied.add(f"nvmlDevice{query}")
            elif error.value not in _NO_SUCH_FIELD:
                self.errors.append(f"{query}: {error}")
        return None

    def first(self, *queries: tuple[Any, ...]) -> Any:
        """The first answer from several generations of one call."""
        for query in queries:
            if (answer := self.get(*query)) is not None:
                return answer
        return None

    def periodic(
        self,
        polls: int,
        ask: Callable[..., _T],
        *arguments: object,
        again: Callable[[_T], bool] = lambda answer: False,
        basis: object = None,
    ) -> _T:
        """`ask(self, *arguments)`, asked anew only once in so many polls.

        It is asked in the next poll too if it has failed, or if `again` holds for its answer;
        and at once when its `basis` has changed.
        """
        key = ask, arguments
        if not self.rotation.is_due(key, basis):
            remembered: _T = self.rotation.recall(key)
            return remembered
        failures = self.failures
        answer = ask(self, *arguments)
        polls = 1 if self.failures > failures or again(answer) else polls
        self.rotation.keep(key, answer, polls, basis)
        return answer

    @property
    def failures(self) -> int:
        """A count that grows when a query fails or is denied, as opposed to being unsupported."""
        return len(self.errors) + len(self.denied)

    @cached_property
    def mig_mode(self) -> int | None:
        """1 if MIG is on."""
        current, _ = self.get("GetMigMode") or (None, None)
        return None if current is None else int(current)

    def text(self, query: str) -> str | None:
        """A string field."""
        return native.text(self.get(query))

    def address(self, query: str, *arguments: object) -> str | None:
        """The PCI address in a query's answer."""
        if (info := self.get(query, *arguments)) is None:
            return None
        try:
            text = native.text(info.busId) or ""
        except UnicodeDecodeError:
            text = ""
        address = parse_address(text)
        if address is None and not text.upper().endswith(_UNSEEN_SWITCH):
            self.errors.append(f"{query}: not a PCI address")
        return address

    def fields(self, *ids: Field) -> dict[Any, Any]:
        """Those field values that the driver has. Each has its own return code.

        A poll's first call also fetches all that the last poll wanted, so one call usually
        suffices.
        """
        if new := [id for id in ids if id not in self._fetched]:
            new = list(dict.fromkeys((*new, *(() if self._fetched else self.rotation.fields))))
            self._fetched.update(zip_longest(new, self.get("GetFieldValues", new) or ()))
        self._wanted |= dict.fromkeys(ids)
        self.rotation.fields = tuple(self._wanted)
        values = {}
        for id in ids:
            if (field := self._fetched[id]) is None or _is_untouched(field):
                continue
            if (code := field.nvmlReturn) == 0 and (kind := field.valueType) < len(_UNION_MEMBERS):
                values[id] = getattr(field.value, _UNION_MEMBERS[kind])
            elif code in (Code.GPU_IS_LOST, Code.RESET_REQUIRED):
                _raise_if_fatal(pynvml.NVMLError(code))
            elif code not in _NO_SUCH_FIELD and code != Code.NO_PERMISSION:
                self.errors.append(f"GetFieldValues: code {code} for {id}")
        return values

    def lacks(self, id: Field) -> bool:
        """Whether a field that was asked for does not exist, as opposed to giving no answer."""
        absent = (Code.NOT_SUPPORTED, Code.INVALID_ARGUMENT)
        return (field := self._fetched[id]) is not None and field.nvmlReturn in absent

    def field(self, id: Field, query: str, *arguments: object) -> Any:
        """A field value; where the driver gives none, the answer of the call that it stands for."""
        value = self.fields(id).get(id)
        return self.get(query, *arguments) if value is None else value

    def has_failed(self, *queries: str) -> bool:
        """Whether one of the queries gave an error or was denied."""
        denied = any(f"nvmlDevice{query}" in self.denied for query in queries)
        return denied or any(error.startswith(queries) for error in self.errors)


def _is_untouched(field: Any) -> bool:
    """With ECC off, a driver may pass over its counts. The zeros that are left read as success."""
    return not (field.nvmlReturn or field.timestamp or field.valueType or field.value.ullVal)


def _raise_if_fatal(error: Any) -> None:
    if state := LIBRARY_STATES.get(error.value):
        raise ProbeError(state, f"NVML: {error}") from None
    if finding := _DEVICE_FINDINGS.get(error.value):
        raise DeviceError(finding, f"NVML: {error}") from None
