"""The `mxSmlEx*` calls that count and name devices, from `pymxsml` or straight from C."""

import ctypes
import glob
import importlib
import os
import sys
from ctypes import byref, c_char, c_uint, c_void_p
from typing import Any

from nodetally_probes.metax import base
from nodetally_probes.report import ProbeError, ProbeState

_SDK_FOLDERS = ("/opt/maca/share/mxsml", "/opt/mxn100/share/mxsml")
_FUNCTION_NOT_FOUND = 13


def from_package(configured: str | None, library: ctypes.CDLL | None) -> Any:
    """Import `pymxsml`'s extension module; None if the host has no such package."""
    if configured:
        sys.path[:0] = [*_wheels(configured), configured]
    else:
        sys.path += [wheel for folder in _SDK_FOLDERS for wheel in _wheels(folder)]
    try:
        module: Any = importlib.import_module("pymxsml.mxsml_extension")
    except Exception as error:  # A broken SDK must not hide cards that the driver can show.
        if configured:
            message = f"pymxsml cannot be imported from {configured}: {error}"
            raise ProbeError(ProbeState.NO_LIBRARY, message) from None
        return None
    if library is not None:
        # Left alone, the package ignores the loader's path and walks all of /opt.
        module.mxSmlExLib = library
    return module


def _wheels(folder: str) -> list[str]:
    return sorted(glob.glob(os.path.join(glob.escape(folder), "pymxsml-*.whl")), reverse=True)


class _PciInfo(ctypes.Structure):
    _fields_ = (("legacy", c_char * 16), ("ids", c_uint * 5), ("busId", c_char * 32))


class Binding:
    """Stands in for the package where only the driver is installed, under the package's names."""

    class MXSMLEXError(Exception):
        def __init__(self, value: int) -> None:
            super().__init__(f"error {value}")
            self.value = value

    def __init__(self, library: ctypes.CDLL) -> None:
        self._library = library

    def _call(self, name: str, *arguments: object) -> None:
        code = base.call(self._library, f"mxSmlEx{name}", *arguments)
        if code != base.SUCCESS:
            raise self.MXSMLEXError(_FUNCTION_NOT_FOUND if code is None else code)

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

    def mxSmlExGetDeviceHandleByIndex(self, index: int) -> c_void_p:
        handle = c_void_p()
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
