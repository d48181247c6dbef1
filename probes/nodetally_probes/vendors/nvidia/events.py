"""Xid and ECC events, passed on as they happen. NVML replays none from before it was asked."""

import ctypes
import threading
import time
from typing import Any

import pynvml

from nodetally_probes.api import DeviceEvent, Identity, Notify, driver_call
from nodetally_probes.vendors.nvidia.gpu import Code, Gpu, nvml, optional

_XID = 0x8
_OTHER_CODES = {0x1: "ecc_single_bit", 0x2: "ecc_double_bit"}
_WANTED = _XID | sum(_OTHER_CODES)
# The longest that a shutdown waits for the watcher to leave the library.
_WAIT_MILLISECONDS = 500
_LEAST_SECONDS = 0.05
_UNSUPPORTED = "NVML announces no Xids here, so they are heard only from the kernel log"


class EventWatcher:
    """Waits for events on a thread of its own."""

    def __init__(self, notify: Notify) -> None:
        self._notify = notify
        self._set: Any = None
        self._thread: threading.Thread | None = None
        # GPUs are registered from several threads, which must not each make a set.
        self._starting = threading.Lock()
        self._watched: dict[object, Identity] = {}
        self._wait_error: str | None = None
        self._xids = 0
        self._closing = threading.Event()

    def watch(self, gpu: Gpu, identity: Identity) -> str | None:
        """Register a GPU, unless that is done. Returns why its Xids are not being heard."""
        key = _key(gpu.handle)
        if self._watched.get(key) == identity:
            return self._wait_error
        # An event can come before the registration has returned, and must find its GPU.
        self._watched[key] = identity
        try:
            self._start()
            supported = gpu.get("GetSupportedEventTypes")
            if mask := _XID if supported is None else supported & _WANTED:
                with driver_call():
                    nvml().nvmlDeviceRegisterEvents(gpu.handle, mask, self._set)
            if not mask & _XID:
                gpu.rotation.notes.add(_UNSUPPORTED)
        except (pynvml.NVMLError, RuntimeError) as error:
            if getattr(error, "value", None) not in (Code.NOT_SUPPORTED, Code.FUNCTION_NOT_FOUND):
                del self._watched[key]
                return f"registering for Xids fails: {error}"
            gpu.rotation.notes.add(_UNSUPPORTED)
        return None

    def xids_heard(self, gpu: Gpu) -> int | None:
        """How many Xids all GPUs have had; None while this GPU's Xids would not be heard."""
        is_heard = _key(gpu.handle) in self._watched and _UNSUPPORTED not in gpu.rotation.notes
        return self._xids if is_heard and not self._wait_error else None

    def close(self) -> None:
        """Leave the library, so that it can be shut down."""
        self._closing.set()
        if self._thread:
            self._thread.join(1.2 * _WAIT_MILLISECONDS / 1000)
            if not self._thread.is_alive():
                optional("nvmlEventSetFree", self._set)

    def _start(self) -> None:
        """Raises NVMLError, or RuntimeError if there is no thread."""
        with self._starting:
            if self._set is None:
                with driver_call():
                    self._set = nvml().nvmlEventSetCreate()
            if self._thread is None:
                (thread := threading.Thread(target=self._wait, daemon=True)).start()
                self._thread = thread

    def _wait(self) -> None:
        while True:
            began, closing = time.monotonic(), self._closing.is_set()
            try:
                event = pynvml.nvmlEventSetWait(self._set, 0 if closing else _WAIT_MILLISECONDS)
            except pynvml.NVMLError as error:
                if closing:
                    # The set is drained first, since no other worker may have heard its events.
                    return
                is_expected = error.value in (Code.TIMEOUT, Code.GPU_IS_LOST)
                self._wait_error = None if is_expected else f"waiting for Xids fails: {error}"
                # Usually the wait has timed out. But a lost GPU makes it fail at
                # once, and the loop must not spin.
                if time.monotonic() - began < _LEAST_SECONDS:
                    self._closing.wait(_LEAST_SECONDS)
                continue
            xid = event.eventType == _XID
            self._xids += xid
            code = f"xid_{event.eventData}" if xid else _OTHER_CODES.get(event.eventType)
            if code and (identity := self._watched.get(_key(event.device))):
                self._notify(DeviceEvent(identity, code))


def _key(handle: Any) -> object:
    """Two handles of one GPU are different objects that hold the same pointer."""
    if isinstance(handle, ctypes._Pointer):
        return ctypes.cast(handle, ctypes.c_void_p).value
    return handle
