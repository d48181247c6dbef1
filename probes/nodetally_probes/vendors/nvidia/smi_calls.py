"""The answers that NVML must have given for `nvidia-smi -q` to print what it did.

Each value is looked for by its path in the XML, and then by its path in the text.
"""

import contextlib
import re
from collections.abc import Callable, Iterator, Mapping
from datetime import UTC, datetime
from functools import partial
from typing import Any
from xml.etree.ElementTree import Element

from nodetally_probes.api.pci import CONTROLLER_3D, Function
from nodetally_probes.api.snapshot import ToolOutput
from nodetally_probes.vendors.nvidia import smi

Call = dict[str, Any]

_NOT_SUPPORTED, _UNKNOWN = 3, 999
# What nvidia-smi prints in place of a value, and NVML's code for that.
_ERRORS = {
    "insufficient permissions": 4,
    "gpu is lost": 15,
    "gpu requires reset": 16,
    "gpu access blocked by the operating system": 17,
    "unknown error": _UNKNOWN,
    "err!": _UNKNOWN,
}
_NO_VALUE = re.compile(r"|n/a|not supported|.*deprecated")
_FLAGS = {"no": 0, "disabled": 0, "false": 0, "yes": 1, "enabled": 1, "true": 1}
_COMPUTE_MODES = {"default": 0, "exclusive_thread": 1, "prohibited": 2, "exclusive_process": 3}
_VIRTUALIZATION = {"none": 0, "pass-through": 1, "vgpu": 2, "host vgpu": 3, "host vsga": 4}
_FABRIC_STATES = {"not started": 1, "in progress": 2, "completed": 3}
# The first whose words all occur gives the number of the recovery action.
_RECOVERY = {
    "none": 0,
    "drain reset": 4,
    "p2p": 3,
    "imex": 5,
    "bus reset": 6,
    "system reboot": 7,
    "reboot": 2,
    "reset": 1,
}
# By the end of an element's tag.
_CLOCK_REASONS = {
    "idle": 0x1,
    "applications_clocks_setting": 0x2,
    "sw_power_cap": 0x4,
    "hw_slowdown": 0x8,
    "sync_boost": 0x10,
    "sw_thermal_slowdown": 0x20,
    "hw_thermal_slowdown": 0x40,
    "hw_power_brake_slowdown": 0x80,
    "display_clock_setting": 0x100,
    "display_clocks_setting": 0x100,
}
# Two bits of the fabric's health mask each, from the lowest on.
_FABRIC_HEALTH = (
    "bandwidth",
    "route_recovery_in_progress",
    "route_unhealthy",
    "access_timeout_recovery",
)
_MEMORY_V2 = 0x02000028
_OUT = {"out": None}


class _NoValueError(Exception):
    def __init__(self, code: int) -> None:
        self.code = code


class _Values:
    """The values below one element. Each method raises _NoValueError."""

    def __init__(self, element: Element) -> None:
        self.element = element

    def part(self, *paths: str) -> "_Values":
        found = (self.element.find(path) for path in paths)
        if (element := next((each for each in found if each is not None), None)) is None:
            raise _NoValueError(_NOT_SUPPORTED)
        if not len(element):
            _Values(element).text(".")  # A whole group may stand for one error.
        return _Values(element)

    def text(self, *paths: str) -> str:
        found = (self.element.findtext(path) for path in paths)
        # A value may be followed by a remark in brackets, and an error may stand in brackets.
        words = next(filter(None, found), "").strip().partition(" [")[0].strip("[]")
        if code := _ERRORS.get(words.lower()):
            raise _NoValueError(code)
        if _NO_VALUE.fullmatch(words.lower()):
            raise _NoValueError(_NOT_SUPPORTED)
        return words

    def number(self, *paths: str, times: int = 1) -> int:
        if not (found := re.match(r"-?[0-9]{1,18}(\.[0-9]{1,9})?", self.text(*paths))):
            raise _NoValueError(_NOT_SUPPORTED)
        return round(float(found[0]) * times)

    def choice(self, choices: Mapping[str, int], *paths: str) -> int:
        if (found := choices.get(self.text(*paths).lower())) is None:
            raise _NoValueError(_NOT_SUPPORTED)
        return found

    def flag(self, *paths: str) -> int:
        return self.choice(_FLAGS, *paths)


def read_snapshot(text: str) -> ToolOutput | None:
    """None if the text holds no `nvidia-smi -q`. Raises ValueError for one that cannot be used."""
    if (query := smi.find(text)) is None:
        return None
    log, calls = _Values(query.log), [_call("Init", [], lambda: None)]
    calls += [
        _call("Shutdown", [], lambda: None),
        _call("DeviceGetCount", [], lambda: len(query.gpus)),
        _call("SystemGetDriverVersion", [], lambda: log.text("kmd_version", "driver_version")),
        _call("SystemGetCudaDriverVersion_v2", [], partial(_cuda_version, log)),
    ]
    cards = []
    untold = [
        "NVLinks, confidential computing, and the profiles of MIG instances",
        "what each PCIe slot allows, beyond what the driver says of it",
    ]
    for index, (address, gpu) in enumerate(query.gpus.items()):
        opening = {"name": "nvmlDeviceGetHandleByIndex", "arguments": [index]}
        if isinstance(gpu, str):
            calls.append(opening | {"error": _ERRORS.get(gpu.lower(), _UNKNOWN)})
        else:
            calls.append(opening | {"answer": {"handle": str(index)}})
            calls += _of_gpu(_Values(gpu), str(index), address)
            if (gpu.findtext("gpu_reset_status/reset_required") or "").strip() == "Yes":
                untold.append(
                    f"what follows from `Reset Required: Yes` on {address}, which is not read"
                )
        cards.append(Function(address, 0x10DE, 0, CONTROLLER_3D, driver="nvidia"))
    if query.earlier:
        untold.append(
            f"what came before: of {query.earlier + 1} runs in the file, this is the last"
        )
    return ToolOutput("nvidia-smi -q", _time(query.log), cards, calls, untold)


def _call(name: str, arguments: list[Any], answer: Callable[[], Any]) -> Call:
    """A call whose last argument is an output fills that in, and returns success."""
    call = {"name": f"nvml{name}", "arguments": arguments}
    try:
        if arguments[-1:] == [_OUT]:
            return call | {"answer": 0, "filled": [answer()]}
        return call | {"answer": answer()}
    except _NoValueError as error:
        # Only the query that bypasses the binding returns its error code. The others raise it.
        return call | {"answer" if name.endswith("Flag_v1") else "error": error.code}


def _of_gpu(gpu: _Values, handle: str, address: str) -> Iterator[Call]:
    text, number, flag = gpu.text, gpu.number, gpu.flag
    # By the query, and its arguments after the handle.
    answers: dict[tuple[Any, ...], Callable[[], Any]] = {
        ("Name",): lambda: text("product_name"),
        ("UUID",): lambda: text("uuid", "gpu_uuid"),
        ("Serial",): lambda: text("serial", "serial_number"),
        ("PciInfo",): lambda: {"busId": address},
        ("MinorNumber",): lambda: number("minor_number"),
        ("VbiosVersion",): lambda: text("vbios_version"),
        ("BoardPartNumber",): lambda: text("board_part_number"),
        ("ModuleId",): lambda: number(".//module_id", "gpu_module_id"),
        ("InforomImageVersion",): lambda: text(".//img_version", ".//image_version"),
        ("PersistenceMode",): lambda: flag("persistence_mode"),
        ("ComputeMode",): lambda: gpu.choice(_COMPUTE_MODES, "compute_mode"),
        ("VirtualizationMode",): lambda: gpu.choice(_VIRTUALIZATION, ".//virtualization_mode"),
        ("C2cModeInfoV1",): lambda: {"isC2cEnabled": flag("c2c_mode", "gpu_c2c_mode")},
        ("MigMode",): lambda: [flag("mig_mode/current_mig", "mig_mode/current")] * 2,
        ("EccMode",): lambda: [flag("ecc_mode/current_ecc", "ecc_mode/current")] * 2,
        ("MaxPcieLinkGeneration",): lambda: number(".//max_link_gen", ".//pcie_generation/max"),
        ("CurrPcieLinkGeneration",): lambda: number(
            ".//current_link_gen", ".//pcie_generation/current"
        ),
        ("MaxPcieLinkWidth",): lambda: number(".//max_link_width", ".//link_width/max"),
        ("CurrPcieLinkWidth",): lambda: number(".//current_link_width", ".//link_width/current"),
        ("CurrentClocksEventReasons",): partial(_clock_reasons, gpu),
        ("UtilizationRates",): lambda: {name: _load(gpu, name) for name in ("gpu", "memory")},
        ("EncoderUtilization",): lambda: [_load(gpu, "encoder"), 0],
        ("DecoderUtilization",): lambda: [_load(gpu, "decoder"), 0],
        ("TemperatureV", 0): lambda: number("temperature/gpu_temp", "temperature/gpu_current_temp"),
        ("PowerUsage",): lambda: _milliwatts(gpu, "average_power_draw", "power_draw"),
        ("EnforcedPowerLimit",): lambda: _milliwatts(
            gpu, "current_power_limit", "enforced_power_limit"
        ),
        ("ClockInfo", 1): lambda: number("clocks/sm_clock", "clocks/sm"),
        ("MaxClockInfo", 1): lambda: number("max_clocks/sm_clock", "max_clocks/sm"),
        ("PowerManagementDefaultLimit",): lambda: _milliwatts(gpu, "default_power_limit"),
        ("ClockInfo", 2): lambda: number("clocks/mem_clock", "clocks/memory"),
        ("RemappedRows",): partial(_remapped_rows, gpu),
        ("RetiredPagesPendingStatus",): lambda: flag(
            ".//pending_retirement", ".//pending_blacklist", ".//pending_page_blacklist"
        ),
        ("RepairStatus",): lambda: [
            flag(f".//{part}_repair_pending") for part in ("channel", "tpc")
        ],
    }
    for kind in (0, 1):
        for counter, group in enumerate(("volatile", "aggregate")):
            answers["TotalEccErrors", kind, counter] = partial(_ecc_errors, gpu, group, bool(kind))
    outputs: dict[str, Callable[[], Any]] = {
        "SramEccErrorStatus": lambda: {"exceeded": flag(".//sram_threshold_exceeded")},
        "UnrepairableMemoryFlag_v1": lambda: [flag(".//unrepairable_memory")],
        "GpuFabricInfoV": partial(_fabric, gpu),
    }
    fields: dict[int, Callable[[], int]] = {
        82: lambda: number("temperature/memory_temp", "temperature/memory_current_temp"),
        94: lambda: number("pci/replay_counter", "pci/replays_since_reset"),
        230: partial(_recovery_action, gpu),
    }
    this = {"handle": handle}
    for (query, *arguments), answer in answers.items():
        yield _call(f"DeviceGet{query}", [this, *arguments], answer)
    for query, answer in outputs.items():
        yield _call(f"DeviceGet{query}", [this, _OUT], answer)
    yield _call("DeviceGetFieldValues", [this, [*fields]], lambda: [*map(_field, fields.values())])
    yield from _of_memory(gpu, gpu, this, None)
    yield from _of_instances(gpu, handle)


def _of_instances(gpu: _Values, card: str) -> Iterator[Call]:
    instances = [_Values(element) for element in gpu.element.iter("mig_device")]
    yield _call("DeviceGetMaxMigDeviceCount", [{"handle": card}], lambda: len(instances))
    for slot, instance in enumerate(instances):
        this = {"handle": f"{card}/{slot}"}
        yield _call("DeviceGetMigDeviceHandleByIndex", [{"handle": card}, slot], this.copy)
        for query, tag in (("Gpu", "gpu_instance_id"), ("Compute", "compute_instance_id")):
            yield _call(f"DeviceGet{query}InstanceId", [this], partial(instance.number, tag))
        yield from _of_memory(gpu, instance, this, _instance_ids(instance.element))


def _of_memory(gpu: _Values, device: _Values, this: Call, ids: list[str] | None) -> Iterator[Call]:
    """The memory of a card or of a MIG instance, and the processes that use it."""

    def memory(*names: str) -> dict[str, int]:
        usage = device.part("fb_memory_usage", "shared_fb_memory_usage")
        return {name: usage.number(name, times=2**20) for name in names}

    sizes = ("total", "used", "free")
    yield _call("DeviceGetMemoryInfo", [this, _MEMORY_V2], partial(memory, *sizes, "reserved"))
    yield _call("DeviceGetMemoryInfo", [this], partial(memory, *sizes))
    for query, letter in (("Compute", "C"), ("Graphics", "G"), ("MPSCompute", "M")):
        listing = partial(_processes, gpu, letter, ids)
        yield _call(f"DeviceGet{query}RunningProcesses_v3", [this], listing)


def _instance_ids(element: Element) -> list[str]:
    return [(element.findtext(f"{kind}_instance_id") or "").strip() for kind in ("gpu", "compute")]


def _processes(gpu: _Values, letter: str, ids: list[str] | None) -> list[Call]:
    found, before = [], Element("ids")
    listing = gpu.element.findall("processes/*")
    if not listing and (gpu.element.findtext("processes") or "").strip() not in ("", "None"):
        raise _NoValueError(_NOT_SUPPORTED)
    for element in listing:
        # In text, the ids of a process's MIG instance stand in the lines above it.
        if element.tag not in ("process_info", "process_id"):
            before.insert(0, element)
            continue
        own_ids = _instance_ids(element if element.tag == "process_info" else before)
        if letter in (element.findtext("type") or "") and ids in (None, own_ids):
            found.append({"pid": _Values(element).number("pid", "."), "usedGpuMemory": None})
    return found


def _field(value: Callable[[], int]) -> Call:
    field = {"nvmlReturn": 0, "timestamp": 1, "valueType": 3, "value": {"ullVal": 0}}
    try:
        return field | {"value": {"ullVal": value()}}
    except _NoValueError as error:
        return field | {"nvmlReturn": error.code}


def _cuda_version(log: _Values) -> int:
    major, tenths = divmod(log.number("cuda_umd_version", "cuda_version", times=10), 10)
    return 1000 * major + 10 * tenths


def _load(gpu: _Values, name: str) -> int:
    return gpu.part("utilization").number(f"{name}_util", name)


def _milliwatts(gpu: _Values, *tags: str) -> int:
    return gpu.part("gpu_power_readings", "power_readings").number(*tags, times=1000)


def _clock_reasons(gpu: _Values) -> int:
    reasons = gpu.part("clocks_event_reasons", "clocks_throttle_reasons").element
    active = [each.tag for each in reasons.iter() if (each.text or "").strip() == "Active"]
    return sum({bit for end, bit in _CLOCK_REASONS.items() for tag in active if tag.endswith(end)})


def _ecc_errors(gpu: _Values, group: str, uncorrected: bool) -> int:
    """Sum the errors. Before Ampere each kind has a total; since then each location has a count."""
    counts = gpu.part(f"ecc_errors/{group}")
    total = "double_bit/total" if uncorrected else "single_bit/total"
    word = "_uncorrectable" if uncorrected else "_correctable"
    found = []
    for path in [each.tag for each in counts.element if word in each.tag] or [total]:
        with contextlib.suppress(_NoValueError):
            found.append(counts.number(path))
    if not found:
        raise _NoValueError(_NOT_SUPPORTED)
    return sum(found)


def _remapped_rows(gpu: _Values) -> list[int]:
    rows = gpu.part("remapped_rows")
    return [
        rows.number("remapped_row_corr", "correctable_error"),
        rows.number("remapped_row_unc", "uncorrectable_error"),
        rows.flag("remapped_row_pending", "pending"),
        rows.flag("remapped_row_failure", "remapping_failure_occurred"),
    ]


def _recovery_action(gpu: _Values) -> int:
    said = set(gpu.text("gpu_recovery_action").lower().split())
    for words, action in _RECOVERY.items():
        if said >= set(words.split()):
            return action
    raise _NoValueError(_NOT_SUPPORTED)


def _fabric(gpu: _Values) -> Call:
    fabric = gpu.part("fabric")
    info: Call = {"state": fabric.choice(_FABRIC_STATES, "state"), "health_mask": 0}
    status = (fabric.element.findtext("status") or "").strip().lower()
    known = {"success": 0, "n/a": 0, "": 0, "not supported": _NOT_SUPPORTED}
    info["status"] = known.get(status, _UNKNOWN)
    with contextlib.suppress(_NoValueError, ValueError):
        info["clique"] = fabric.number("cliqueId", "cliqueid")
        info["cluster"] = [
            *bytes.fromhex(fabric.text("clusterUuid", "clusteruuid").replace("-", ""))
        ]
    for place, tag in enumerate(_FABRIC_HEALTH):
        with contextlib.suppress(_NoValueError):
            is_bad = fabric.choice(_FLAGS | {"full": 0, "degraded": 1}, f"health/{tag}")
            info["health_mask"] |= (1 if is_bad else 2) << 2 * place
    with contextlib.suppress(_NoValueError):
        is_right = fabric.text("health/incorrect_configuration").lower() == "none"
        info["health_mask"] |= (1 if is_right else 2) << 8
    return info


def _time(log: Element) -> datetime | None:
    """nvidia-smi prints the host's local time and no zone."""
    with contextlib.suppress(ValueError):
        text = (log.findtext("timestamp") or "").strip()
        return datetime.strptime(text, "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC)
    return None
