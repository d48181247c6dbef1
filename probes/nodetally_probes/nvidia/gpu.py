"""The one place that turns NVML's errors into "no such field", "bad GPU" or "bad library"."""

from collections.abc import Callable
from enum import IntEnum
from typing import Any, Self, TypeVar

import pynvml

from nodetally_probes import native, pci
from nodetally_probes.report import DeviceError, Finding, ProbeError, ProbeState

_T = TypeVar("_T")


class Code(IntEnum):
    """The return codes that get a treatment of their own."""

    UNINITIALIZED = 1
    INVALID_ARGUMENT = 2
    NOT_SUPPORTED = 3
    NO_PERMISSION = 4
    NOT_FOUND = 6
    DRIVER_NOT_LOADED = 9
    LIBRARY_NOT_FOUND = 12
    FUNCTION_NOT_FOUND = 13
    GPU_IS_LOST = 15
    RESET_REQUIRED = 16
    OPERATING_SYSTEM = 17
    VERSION_MISMATCH = 18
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
# The member of a field value's union, by its value type.
_UNION_MEMBERS = ("dVal", "uiVal", "ulVal", "ullVal", "sllVal", "siVal", "usVal")


def optional(function: str, *arguments: object) -> Any:
    """Call a function that concerns no device; None if it fails."""
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):
        return None


class Gpu:
    """A handle that lasts one poll, and a tally of the queries that failed on it."""

    def __init__(self, handle: Any) -> None:
        self.handle = handle
        self.errors: list[str] = []
        self.denied: set[str] = set()
        # What `fixed` has learnt, which may come from an earlier poll of the same GPU.
        self.memo: dict[object, Any] = {}

    @classmethod
    def at(cls, index: int) -> Self:
        """Attach the GPU at an index."""
        try:
            return cls(pynvml.nvmlDeviceGetHandleByIndex(index))
        except pynvml.NVMLError as error:
            _raise_if_fatal(error)
            denied = error.value == Code.NO_PERMISSION
            finding = Finding.ACCESS_DENIED if denied else Finding.LOST
            raise DeviceError(finding, f"NVML: {error}") from None

    def get(self, query: str, *arguments: object) -> Any:
        """Call `nvmlDevice<query>`; None if that field alone cannot be had."""
        # An older binding lacks functions just as an older driver does.
        if (function := getattr(pynvml, f"nvmlDevice{query}", None)) is None:
            return None
        try:
            return function(self.handle, *arguments)
        except UnicodeDecodeError:
            self.errors.append(f"{query}: not text")
        except pynvml.NVMLError as error:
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

    def fixed(self, ask: Callable[..., _T], *arguments: object) -> _T:
        """`ask(self, *arguments)`, for what a GPU never changes. A failure is not remembered."""
        if (key := (ask, arguments)) not in self.memo:
            errors = len(self.errors)
            answer = ask(self, *arguments)
            if self.denied or len(self.errors) > errors:
                return answer
            self.memo[key] = answer
        remembered: _T = self.memo[key]
        return remembered

    def text(self, query: str) -> str | None:
        """A string field."""
        return native.text(self.get(query))

    def address(self, query: str, *arguments: object) -> str | None:
        """The PCI address in a query's answer."""
        if (info := self.get(query, *arguments)) is None:
            return None
        try:
            address = pci.parse_address(native.text(info.busId) or "")
        except UnicodeDecodeError:
            address = None
        if address is None:
            self.errors.append(f"{query}: not a PCI address")
        return address

    def fields(self, *ids: int) -> dict[int, Any]:
        """Those field values that the driver has, by id. Each carries its own return code."""
        values = {}
        for id, field in zip(ids, self.get("GetFieldValues", ids) or (), strict=False):
            if (code := field.nvmlReturn) == 0 and (kind := field.valueType) < len(_UNION_MEMBERS):
                values[id] = getattr(field.value, _UNION_MEMBERS[kind])
            elif code not in _NO_SUCH_FIELD and code != Code.NO_PERMISSION:
                self.errors.append(f"GetFieldValues: code {code} for {id}")
        return values

    def failed(self, *queries: str) -> bool:
        """Whether a query whose name starts so gave an error, as opposed to being unsupported."""
        return any(error.startswith(queries) for error in self.errors)


def _raise_if_fatal(error: Any) -> None:
    if state := LIBRARY_STATES.get(error.value):
        raise ProbeError(state, f"NVML: {error}") from None
    if finding := _DEVICE_FINDINGS.get(error.value):
        raise DeviceError(finding, f"NVML: {error}") from None
