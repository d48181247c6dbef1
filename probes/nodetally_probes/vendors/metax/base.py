"""A ctypes binding of the few `mxSml*` calls that give readings and availability."""

import ctypes
from ctypes import c_char, c_float, c_int, c_long, c_uint
from typing import Any, TypeVar

from nodetally_probes.api import DeviceError, Finding, driver_call

SUCCESS, NO_DEVICE, NOT_SUPPORTED, PERMISSION_DENIED = 0, 2, 3, 8
_INVALID_DEVICE, _INVALID_DIE, _INVALID_INPUT = 6, 7, 9
_NO_SUCH_FIELD = (NOT_SUPPORTED, _INVALID_DIE, _INVALID_INPUT, None)

_T = TypeVar("_T", bound="ctypes.Structure | ctypes._SimpleCData[Any]")


class DeviceInfo(ctypes.Structure):
    _fields_ = (
        ("device_id", c_uint),
        ("unused", c_uint),
        ("address", c_char * 32),
        ("gpu_id", c_uint),
        ("node_id", c_uint),
        ("uuid", c_char * 96),
        ("brand", c_uint),
        ("mode", c_uint),
        ("name", c_char * 32),
    )


class Memory(ctypes.Structure):
    """In KiB. The first pair is only what the PCI window shows; the last is host memory."""

    _fields_ = tuple(
        (name, c_long)
        for name in ("visible_total", "visible_used", "total", "used", "host_total", "host_used")
    )


class Rail(ctypes.Structure):
    _fields_ = (("millivolts", c_uint), ("milliamperes", c_uint), ("milliwatts", c_uint))


class Ecc(ctypes.Structure):
    _fields_ = tuple(
        (name, c_uint) for name in ("sram_ce", "sram_ue", "dram_ce", "dram_ue", "retired_pages")
    )


class PcieInfo(ctypes.Structure):
    _fields_ = (("gigatransfers", c_float), ("width", c_uint))


class Topology(ctypes.Structure):
    _fields_ = (("topology_id", c_uint), ("socket_id", c_uint), ("die_id", c_uint))


class UnavailableReason(ctypes.Structure):
    _fields_ = (("code", c_int), ("text", c_char * 64))


class Slice(ctypes.Structure):
    _fields_ = (
        ("parent", c_uint),
        ("slice_id", c_uint),
        ("memory_quota", c_uint),
        ("queue_priority", c_uint),
        ("compute_quota", c_uint),
        ("minor", c_uint),
        ("device_priority", c_uint),
        ("uuid", c_char * 96),
    )


class SliceMemory(ctypes.Structure):
    """In bytes."""

    _fields_ = (("total", c_long), ("used", c_long), ("free", c_long))


class ProcessShare(ctypes.Structure):
    _fields_ = (("address", c_char * 32), ("gpu_id", c_uint), ("memory_bytes", ctypes.c_ulong))


class ProcessInfo(ctypes.Structure):
    _fields_ = (
        ("pid", c_uint),
        ("name", c_char * 64),
        ("count", c_uint),
        ("shares", ProcessShare * 64),
    )


def call(library: ctypes.CDLL | None, symbol: str, *arguments: object) -> int | None:
    """Call a function; None if this release of the library lacks it."""
    if (function := getattr(library, symbol, None)) is None:
        return None
    with driver_call():
        return int(function(*arguments))


def string(library: ctypes.CDLL | None, symbol: str, *arguments: object) -> bytes | None:
    """Call a function that ends in a buffer and a pointer to its size."""
    buffer, size = ctypes.create_string_buffer(128), c_uint(128)
    code = call(library, symbol, *arguments, buffer, ctypes.byref(size))
    return buffer.value if code == SUCCESS else None


class MetaxCard:
    """One device id of the base API for one poll, and a count of the queries that failed."""

    def __init__(self, library: ctypes.CDLL | None, device_id: int) -> None:
        self.library = library
        self.device_id = device_id
        self.errors: list[str] = []
        self.denied: set[str] = set()
        # The queries that failed or were denied, with their numeric arguments.
        self._failed: set[tuple[object, ...]] = set()

    def has_failed(self, query: str, *arguments: int) -> bool:
        """Whether a query gave no answer though the card may have one."""
        return (query, *arguments) in self._failed

    def get(self, query: str, result: type[_T], *arguments: int) -> _T | None:
        """Call `mxSmlGet<query>`; None if that field alone cannot be had."""
        value = result()
        return value if self._ask(query, *arguments, ctypes.byref(value)) else None

    def number(self, query: str, *arguments: int, kind: type[Any] = c_int) -> int | None:
        """A field that is one integer."""
        value = self.get(query, kind, *arguments)
        return None if value is None else int(value.value)

    def state(self, query: str) -> int | None:
        """A field that is a code, which the library also puts into words."""
        code, words, size = c_uint(), ctypes.create_string_buffer(256), c_uint(256)
        answered = self._ask(query, ctypes.byref(code), words, ctypes.byref(size))
        return code.value if answered else None

    def array(self, query: str, item: type[Any], *arguments: int, size_last: bool = False) -> Any:
        """A field that is a list; empty if it cannot be had."""
        items, size = (item * 16)(), c_uint(16)
        pointers = [ctypes.byref(size), items]
        ordered = reversed(pointers) if size_last else pointers
        return items[: size.value] if self._ask(query, *arguments, *ordered) else []

    def processes(self) -> list[ProcessInfo] | None:
        """The card's processes. A first call counts them, and the second leaves room for more."""
        size = c_uint(0)
        if not self._ask("SingleGpuProcess", ctypes.byref(size), (ProcessInfo * 1)()):
            return None
        if not size.value:
            return []
        size.value = min(size.value + 8, 1024)
        items = (ProcessInfo * size.value)()
        return (
            items[: size.value]
            if self._ask("SingleGpuProcess", ctypes.byref(size), items)
            else None
        )

    def _ask(self, query: str, *arguments: object) -> bool:
        code = call(self.library, f"mxSmlGet{query}", self.device_id, *arguments)
        if code in (NO_DEVICE, _INVALID_DEVICE):
            raise DeviceError(Finding.LOST, f"mxSmlGet{query} no longer knows the device")
        if code == SUCCESS or code in _NO_SUCH_FIELD:
            return code == SUCCESS
        self._failed.add((query, *(n for n in arguments if isinstance(n, int))))
        if code == PERMISSION_DENIED:
            self.denied.add(f"mxSmlGet{query}")
        else:
            self.errors.append(f"mxSmlGet{query} returned {code}")
        return False
