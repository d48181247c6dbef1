"""Reading NVIDIA GPUs through NVML."""

import contextlib
import ctypes
import os
import re
import stat
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pynvml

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
    driver_call,
)
from nodetally_probes.api.report import MAX_SLOTS
from nodetally_probes.linux import device_files, native, pcie
from nodetally_probes.linux.sysfs import read_text
from nodetally_probes.vendors.nvidia import checks, driver, fabric, health, mig, modes, sensors
from nodetally_probes.vendors.nvidia.events import EventWatcher
from nodetally_probes.vendors.nvidia.gpu import LIBRARY_STATES, Code, Gpu, nvml, optional
from nodetally_probes.vendors.nvidia.profiling import Profiler
from nodetally_probes.vendors.nvidia.rotation import FIXED, SLOW, Rotation

_LIBRARY = "libnvidia-ml.so"
_INIT_NO_ATTACH = 2


@contextmanager
def opened(options: Options, notify: Notify) -> Iterator[Probe]:
    """Hold NVML open."""
    if not taps.current.is_replay:
        _load(options)
    try:
        if not (options.cautious and _opens_unattached()):
            nvml().nvmlInit()
    except pynvml.NVMLError as error:
        raise _explain(error, options) from None
    events = EventWatcher(notify) if options.events else None
    try:
        yield _Nvml(options, events)
    finally:
        if events:
            events.close()
        with contextlib.suppress(pynvml.NVMLError):
            nvml().nvmlShutdown()


def _load(options: Options) -> None:
    """Load NVML from the host if we have none of our own. pynvml then finds it loaded."""
    named = options.settings.get("driver_root")
    if not named and (options.root == Path("/") or not _obstacle(driver.LIBRARY)):
        return
    obstacle = named and f"{driver.LIBRARY} is not below driver_root ({named})"
    for library, root in driver.installations(options.root, named):
        if not (obstacle := _obstacle(str(library))):
            if options.copy_device_files:
                # A driver's container has a /dev of its own, and the host's then lacks the files.
                device_files.copy_from(root / "dev", driver.DEVICE_FILES)
            return
    if obstacle:
        raise ProbeError(ProbeState.NO_LIBRARY, obstacle)


def _obstacle(library: str) -> str | None:
    """Load a library, or say why that fails."""
    try:
        ctypes.CDLL(library)
    except OSError as error:
        return str(error)
    return None


def _opens_unattached() -> bool:
    """Open NVML without touching a GPU. False if it then counts none, as most drivers do."""
    nvml().nvmlInitWithFlags(_INIT_NO_ATTACH)
    if optional("nvmlDeviceGetCount"):
        return True
    nvml().nvmlShutdown()
    return False


class _Nvml:
    def __init__(self, options: Options, events: EventWatcher | None) -> None:
        self._options = options
        self._root = options.root
        self._events = events
        self._library = native.loaded_path(_LIBRARY)
        self._gpus: dict[str, Gpu] = {}
        # By UUID.
        self._profilers: defaultdict[str | None, Profiler] = defaultdict(Profiler)
        self._traffic: defaultdict[str | None, fabric.Traffic] = defaultdict(fabric.Traffic)
        # By slot: the UUID of the GPU that was last in it, and that GPU's remembered answers.
        self._rotations: dict[str, tuple[object, Rotation]] = {}

    def slots(self) -> tuple[str, ...]:
        try:
            with driver_call():
                count = nvml().nvmlDeviceGetCount()
        except pynvml.NVMLError as error:
            raise _explain(error, self._options) from None
        if count > MAX_SLOTS:
            raise ProbeError(ProbeState.FAILED, f"NVML claims {count} GPUs")
        return tuple(map(str, range(count)))

    def listing(self) -> Listing:
        slots = self.slots()
        cuda = optional("nvmlSystemGetCudaDriverVersion_v2") or optional(
            "nvmlSystemGetCudaDriverVersion"
        )
        return Listing(
            slots=slots,
            driver_version=native.text(optional("nvmlSystemGetDriverVersion")),
            runtime_version=f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda and cuda > 0 else None,
            library=self._library,
            stamp=f"{native.file_stamp(self._library)} {_module_version(self._root)}",
        )

    def identify(self, slot: str) -> Identity:
        gpu = Gpu.at(int(slot))
        uuid, index = gpu.text("GetUUID"), int(slot)
        owner, rotation = self._rotations.get(slot, (None, None))
        if rotation is None or uuid is None or uuid != owner:
            rotation = Rotation(index, self._options.fresh_polls)
        rotation.advance()
        gpu.rotation, self._gpus[slot], self._rotations[slot] = rotation, gpu, (uuid, rotation)
        # The minor number may change with the MIG mode.
        return gpu.periodic(FIXED, _identity, index, uuid, basis=gpu.mig_mode)

    def listen(self, slot: str, identity: Identity) -> str | None:
        return self._events.watch(self._gpus[slot], identity) if self._events else None

    def read(self, slot: str, identity: Identity) -> DeviceReport:
        gpu, options = self._gpus[slot], self._options
        readings: dict[str, Any] = sensors.memory(gpu)
        if options.sensors:
            readings |= sensors.read(gpu)
        # A GPU that is going away answers its name from memory, and nothing else.
        if gpu.errors and all(value is None for value in readings.values()):
            raise DeviceError(Finding.READ_FAILED, f"every reading failed: {gpu.errors[-1]}")
        partitions = mig.instances(gpu, identity, options)
        if gpu.denied and not partitions and all(value is None for value in readings.values()):
            raise DeviceError(Finding.ACCESS_DENIED, "no reading is allowed")

        # These readings come after the checks above, which a remembered value would
        # wrongly satisfy.
        link = gpu.periodic(FIXED, _pcie_link, self._root, identity)
        if options.sensors:
            readings |= sensors.slow(gpu, bool(readings["utilization_ratio"]), link)
            readings["link_bytes_per_second"] = self._traffic[identity.uuid].rate(gpu)
        if options.profiling:
            profiler = self._profilers[identity.uuid]
            profiler.keep_for(partitions and [part.identity for part in partitions])
            if partitions is None:
                readings |= profiler.read(gpu)
            else:
                partitions = tuple(mig.profiled(gpu, part, profiler) for part in partitions)
        readings["licensed"] = modes.is_licensed(gpu)
        whole, throttle = partitions is None, health.throttle_reasons(gpu)
        results, counts = health.read(gpu, throttle)
        xids = self._events.xids_heard(gpu) if self._events else None
        links, used = fabric.read(gpu, identity, whole, xids), readings.get("memory_used_bytes")
        # Each MIG instance has users and a compute mode of its own.
        users = sensors.users(gpu, options.processes, used) if whole else sensors.Users(None, None)
        results += [*links.checks, *modes.of_card(gpu)]
        results += modes.compute_mode(gpu, users) if whole else ()
        if modes.holds_memory_for_others(gpu, identity.product) or (
            whole and sensors.may_be_reserve(readings)
        ):
            results.append(checks.found(Finding.LEFTOVER_MEMORY, None))
        readings |= counts | _pcie_widths(gpu, link)
        readings["links_up"] = links.links_up
        limited = Condition(Finding.PERMISSION_LIMITED, ", ".join(sorted(gpu.denied)))
        return DeviceReport(
            identity,
            readings,
            (*checks.conditions(results), *([limited] if gpu.denied else [])),
            unchecked=checks.unchecked(results),
            throttle_reasons=throttle,
            partitions=partitions,
            idle_links=links.idle_links,
            links_may_differ=links.may_differ,
            link_peers=links.peers,
            fabric_clique=links.clique,
            processes=users.computing if options.processes else None,
            in_use=users.in_use,
            unreadable_fields=len(gpu.errors),
            notes=tuple(sorted(gpu.rotation.notes)),
        )


def _identity(gpu: Gpu, index: int, uuid: str | None) -> Identity:
    minor = gpu.get("GetMinorNumber")
    minor = minor if minor is not None and 0 <= minor < 255 else None
    capability, module = gpu.get("GetCudaComputeCapability"), gpu.get("GetModuleId")
    return Identity(
        uuid=uuid,
        pci_address=gpu.address("GetPciInfo"),
        product=gpu.text("GetName"),
        index=index,
        minor=minor,
        compute_capability="{}.{}".format(*capability) if capability else None,
        device_files=() if minor is None else (f"/dev/nvidia{minor}",),
        serial=native.stamped(gpu.get("GetSerial")),
        part_number=native.stamped(gpu.get("GetBoardPartNumber")),
        firmware_version=native.stamped(gpu.get("GetVbiosVersion")),
        inforom_version=native.stamped(gpu.get("GetInforomImageVersion")),
        slot=None if module is None else f"module {module}",
    )


def _pcie_link(gpu: Gpu, root: Path, identity: Identity) -> pcie.Link:
    link = pcie.link(root, identity.pci_address, gpu.get("GetMaxPcieLinkWidth"))
    # A GPU that shares a package with its CPU talks over C2C, and its PCIe link is a placeholder.
    placeholder = modes.shares_memory_with_cpu(gpu, identity.product)
    # A guest cannot see the real slot, and clouds wire some cards with half of their lanes.
    return link._replace(allowed=None) if placeholder or modes.is_guest(gpu) else link


def _pcie_widths(gpu: Gpu, link: pcie.Link) -> dict[str, int | None]:
    """The link's widths. NVML is asked rarely while it and sysfs both show the full width."""
    on_bus = link.width_on_bus()
    width = gpu.periodic(
        SLOW, Gpu.get, "GetCurrPcieLinkWidth", again=lambda now: not now == on_bus == link.allowed
    )
    return link.widths(on_bus, width)


def _explain(error: Any, options: Options) -> ProbeError:
    """Say why NVML as a whole refused."""
    state = LIBRARY_STATES.get(error.value, ProbeState.FAILED)
    message = f"NVML: {error}"
    if error.value == Code.LIBRARY_NOT_FOUND:
        folders = os.environ.get("LD_LIBRARY_PATH")
        tried = f"LD_LIBRARY_PATH ({folders}) or " if folders else ""
        message = f"{driver.LIBRARY} is not in {tried}the system's library folders"
        if options.root != Path("/"):
            message += ", nor in a usual place of the host; `driver_root` names another"
    elif state is ProbeState.VERSION_MISMATCH:
        found = re.search(r"\.so\.(\d+\.[\d.]+)", native.loaded_path(_LIBRARY) or "")
        library = found[1] if found else optional("nvmlSystemGetNVMLVersion")
        module = _module_version(options.root)
        message += f" (library {library or 'unknown'}, kernel module {module or 'unknown'})"
    elif error.value == Code.MEMORY:
        state = ProbeState.NO_WORKER
    elif error.value in (Code.NO_PERMISSION, Code.OPERATING_SYSTEM) or (
        error.value == Code.UNKNOWN and _shut_out(options)
    ):
        state = ProbeState.ACCESS_DENIED
        message += "; /dev/nvidia* cannot be opened"
    return ProbeError(state, message)


def _shut_out(options: Options) -> bool:
    """NVML says only "Unknown Error" when a device cgroup denies its nodes, so look at one."""
    control = (Path("/") if options.copy_device_files else options.root) / "dev/nvidiactl"
    try:
        if stat.S_ISCHR(control.stat().st_mode):
            os.close(os.open(control, os.O_RDWR))
            return False
    except PermissionError:
        return True
    except OSError:
        pass
    return options.worked_before


def _module_version(root: Path) -> str | None:
    file = f"{root}/proc/driver/nvidia/version"
    found = re.search(r"\s(\d{3,}\.[\d.]+)\s", f"{read_text(file)} ")
    return found[1] if found else None
