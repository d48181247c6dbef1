"""The `mxSmlEx*` calls that count and name devices, from `pymxsml` or straight from C."""

import ctypes
import glob
import importlib
import os
import sys
from ctypes import byref, c_char, c_uint, c_void_p
from enum import StrEnum
from typing import Any

from nodetally_probes import taps
from nodetally_probes.api import ProbeError, ProbeState, driver_call
from nodetally_probes.linux.sysfs import numeric_order

_SDK_FOLDERS = ("/opt/maca/share/mxsml", "/opt/mxn100/share/mxsml")
_FUNCTION_NOT_FOUND = 13


class ExtensionCall(StrEnum):
    """The functions that we call, by their names in the package."""

    INIT = "mxSmlExInit"
    SHUTDOWN = "mxSmlExShutdown"
    DRIVER_VERSION = "mxSmlExSystemGetDriverVersion"
    COUNT = "mxSmlExDeviceGetCount"
    HANDLE = "mxSmlExDeviceGetHandleByIndex"
    NAME = "mxSmlExDeviceGetName"
    UUID = "mxSmlExDeviceGetUUID"
    PCI_INFO = "mxSmlExDeviceGetPciInfo"


class ExtensionError(Exception):
    """A call has failed. The codes are NVML's."""

    def __init__(self, function: ExtensionCall, code: int | None) -> None:
        super().__init__(f"{function} returned {code}")
        self.code = code


class Extension:
    """Calls the package if it has all that we need, and our own binding otherwise."""

    def __init__(self, package: Any, library: ctypes.CDLL | None) -> None:
        self._api = package
        if library is None:
            return
        # The package and our binding are never mixed, because a handle is only known to work with
        # the one that made it.
        if all(hasattr(package, name) for name in (*ExtensionCall, "MXSMLEXError")):
            # Left alone, the package ignores the loader's path and walks all of /opt.
            package.mxSmlExLib = library
        else:
            self._api = _Binding(library)

    def call(self, function: ExtensionCall, *arguments: object) -> Any:
        """None if this release lacks the function, or its answer is not text."""
        failure: Any = getattr(self._api, "MXSMLEXError", _Binding.MXSMLEXError)
        if not hasattr(api := taps.current.library(self._api, failure), function):
            return None
        try:
            with driver_call():
                return getattr(api, function)(*arguments)
        except UnicodeDecodeError:
            return None
        except failure as error:
            if (code := getattr(error, "value", None)) == _FUNCTION_NOT_FOUND:
                return None
            raise ExtensionError(function, code) from None


def import_package(configured: str | None) -> Any:
    """`pymxsml`'s extension module; None if the host has no such package."""
    if configured:
        sys.path[:0] = [*_wheels(configured), configured]
    else:
        sys.path += [wheel for folder in _SDK_FOLDERS for wheel in _wheels(folder)]
    try:
        return importlib.import_module("pymxsml.mxsml_extension")
    except Exception as error:  # A broken SDK must not hide cards that the driver can show.
        if configured:
            message = f"pymxsml cannot be imported from {configured}: {error}"
            raise ProbeError(ProbeState.NO_LIBRARY, message) from None
        return None


def _wheels(folder: str) -> list[str]:
    """The pymxsml wheels in a folder, newest first."""
    found = glob.glob(os.path.join(glob.escape(folder), "pymxsml-*.whl"))
    return sorted(found, key=numeric_order, reverse=True)


class _PciInfo(ctypes.Structure):
    _fields_ = (("legacy", c_char * 16), ("ids", c_uint * 5), ("busId", c_char * 32))


class _Binding:
    """Stands in for the package where only the driver is installed, under the package's names."""

    class MXSMLEXError(Exception):
        def __init__(self, value: int) -> None:
            super().__init__(f"error {value}")
            self.value = value

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def _call(self, name: str, *arguments: object) -> None:
        function = getattr(self._library, f"mxSmlEx{name}", None)
        if code := _FUNCTION_NOT_FOUND if function is None else function(*arguments):
            raise self.MXSMLEXError(code)

    def _string(self, name: str, *arguments: object) -> bytes:
        buffer = ctypes.create_string_buffer(96)
        self._call(name, *arguments, buffer, len(buffer))
        return buffer.value

    def mxSmlExInit(self) -> None:
        self._call("Init")

    def mxSmlExShutdown(self) -> None:
        self._call("Shutdown")

    def mxSmlExSystemGetDriverVersion(self) -> bytes:
        return self._string("SystemGetDriverVersion")

    def mxSmlExDeviceGetCount(self) -> int:
        count = c_uint()
        self._call("DeviceGetCount", byref(count))
        return count.value

    def mxSmlExDeviceGetHandleByIndex(self, index: int) -> c_void_p:
        handle = c_void_p()
        # The C symbol has its words in another order than the Python name.
        self._call("GetDeviceHandleByIndex", index, byref(handle))
        return handle

    def mxSmlExDeviceGetName(self, handle: c_void_p) -> bytes:
        return self._string("DeviceGetName", handle)

    def mxSmlExDeviceGetUUID(self, handle: c_void_p) -> bytes:
        return self._string("DeviceGetUUID", handle)

    def mxSmlExDeviceGetPciInfo(self, handle: c_void_p) -> _PciInfo:
        info = _PciInfo()
        self._call("DeviceGetPciInfo", handle, byref(info))
        return info
