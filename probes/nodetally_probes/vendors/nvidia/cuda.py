"""The self-test. NVML can report no trouble on a GPU on which CUDA cannot start."""

import ctypes
import os
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_ulonglong, c_void_p

from nodetally_probes.api.self_test import SelfTestResult, Step

_LIBRARY = "libcuda.so.1"
_BYTES = 64 * 2**20
# Between them, the two patterns both set and clear each bit.
_PATTERNS = (0xA5, 0x5A)
_ECC_UNCORRECTABLE = 214
# An exception on the device: an illegal address, a timeout, a stack error, an illegal instruction,
# a misaligned address, a wrong address space or program counter, and a launch that has failed.
_LAUNCH_FAILURES = (700, 702, 714, 715, 716, 717, 718, 719)
_NO_ACCESS = "this user may not open /dev/nvidia*, or /dev/nvidia-uvm is absent"
_MISMATCH = "libcuda and the kernel module differ in version; reboot, or reload the module"
# The errors that have a likely cause, by their numbers in cuda.h.
_CAUSES = {
    2: "the device's memory is full",
    3: _NO_ACCESS,
    34: f"the {_LIBRARY} that was loaded is the toolkit's stub; see LD_LIBRARY_PATH",
    46: "the device is busy, or its compute mode shuts us out",
    100: f"CUDA does not see the device: {_NO_ACCESS}",
    102: "the virtual GPU has no licence",
    304: _NO_ACCESS,
    800: "this user is not permitted",
    802: "Fabric Manager is not running, or the fabric is not ready",
    803: _MISMATCH,
    804: _MISMATCH,
    999: "the module nvidia-uvm may not be loaded, or /dev/nvidia-uvm cannot be opened",
}


class _CudaError(Exception):
    def __init__(self, call: str, name: str, code: int) -> None:
        cause = f": {_CAUSES[code]}" if code in _CAUSES else ""
        super().__init__(f"{call} returned {name} ({code}){cause}")
        self.call, self.code = call, code


def self_test(uuid: str, address: str | None, step: Step) -> SelfTestResult:
    """Open a context on one device, fill some of its memory, and read that back."""
    # CUDA reads this as it starts, and then opens no other GPU.
    os.environ["CUDA_VISIBLE_DEVICES"] = uuid
    try:
        return _exercise(_Cuda(step), address)
    except _CudaError as error:
        if error.code in _LAUNCH_FAILURES and error.call != "cuInit":
            return SelfTestResult("aborted", str(error))
        return SelfTestResult(
            "faulty" if error.code == _ECC_UNCORRECTABLE else "unknown", str(error)
        )
    except (OSError, AttributeError) as error:
        return SelfTestResult("unknown", f"{_LIBRARY} cannot be used: {error}")


class _Cuda:
    def __init__(self, step: Step) -> None:
        self._library = ctypes.CDLL(_LIBRARY)
        self._step = step

    def call(self, function: str, *arguments: object) -> None:
        # cuInit waits for whatever holds the driver, which may be another GPU.
        self._step(function, function != "cuInit")
        if code := getattr(self._library, function)(*arguments):
            name = c_char_p()
            self._library.cuGetErrorName(code, byref(name))
            raise _CudaError(function, (name.value or b"an error").decode(errors="replace"), code)


def _exercise(cuda: _Cuda, address: str | None) -> SelfTestResult:
    device, context, memory = c_int(), c_void_p(), c_ulonglong()
    cuda.call("cuInit", c_uint(0))
    if address:
        cuda.call("cuDeviceGetByPCIBusId", byref(device), address.encode())
    else:
        cuda.call("cuDeviceGet", byref(device), c_int(0))
    cuda.call("cuCtxCreate_v2", byref(context), c_uint(0), device)
    cuda.call("cuMemAlloc_v2", byref(memory), c_size_t(_BYTES))
    copy = bytearray(_BYTES)
    for pattern in _PATTERNS:
        cuda.call("cuMemsetD32_v2", memory, c_uint(pattern * 0x01010101), c_size_t(_BYTES // 4))
        cuda.call("cuCtxSynchronize")
        target = (ctypes.c_char * _BYTES).from_buffer(copy)
        cuda.call("cuMemcpyDtoH_v2", target, memory, c_size_t(_BYTES))
        if wrong := _BYTES - copy.count(pattern):
            return SelfTestResult(
                "faulty", f"wrong data: {wrong} byte(s) differ from what was written"
            )
    cuda.call("cuMemFree_v2", memory)
    cuda.call("cuCtxDestroy_v2", context)
    return SelfTestResult("passed", f"{_BYTES >> 20} MiB were written and read back")
