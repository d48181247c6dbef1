"""Why does this node show no GPUs? The evidence, from the bus up, each with its next step."""

import glob
import os
import stat
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Literal

from nodetally.api import CheckState, Device, Health, LogState, Node, Occupancy, ProbeStatus
from nodetally.api.node import EXCLUDE_WARNING
from nodetally.facts.host import HostFacts
from nodetally.merge.cordons import lifting, terms
from nodetally.settings import Settings
from nodetally.sources.checks.command import obstacle
from nodetally_probes.api import Vendor
from nodetally_probes.api.observation import Observation
from nodetally_probes.linux.sysfs import read_text
from nodetally_probes.vendors import all_vendors


def diagnose(
    node: Node, host: HostFacts, settings: Settings, environ: Mapping[str, str]
) -> Iterator[Observation]:
    """Everything worth knowing, in the order in which one thing rests on another."""
    yield from _host(node, host, settings)
    for probe in node.probes:
        if not (probe.has_hardware or not probe.can_tell or host.cards.get(probe.name)):
            continue
        # The daemon may be of a later release, and know a vendor that this command does not.
        if vendor := all_vendors().get(probe.name):
            yield from _bus(vendor, host, settings.host_root)
            if not node.resources.simulated and probe.has_hardware:
                has_copies = settings.copy_device_files and vendor.has_library
                yield from _device_nodes(
                    vendor, probe, Path("/") if has_copies else settings.host_root
                )
                yield from vendor.quirks.diagnose(settings.host_root, host.container)
        yield _probe(probe)
        yield from (Observation("note", f"{probe.name} probe", note) for note in probe.notes)
        yield from _variables(vendor, environ) if vendor else ()
    for device in node.devices:
        yield from _device(device)
    if not node.resources.simulated:
        yield _kernel_log(node)
    yield from _own_health(node, settings)
    for name, ceiling in node.ceilings.items():
        if ceiling != node.resources.capacity[name]:
            text = f"{ceiling} of {node.resources.capacity[name]} {name} may be offered"
            yield Observation("note", "settings", text, "See [limits] and [reserved].")


def _host(node: Node, host: HostFacts, settings: Settings) -> Iterator[Observation]:
    if node.resources.simulated:
        yield Observation("note", "host", "this node is simulated", "Leave out --demo.")
    elif not host.bus_readable:
        text = f"no PCI bus shows below {settings.host_root}"
        yield Observation("note", "bus", text, "In a container, mount the host's /sys.")
    elif not any(device.probe for device in node.devices):
        step = "If there should be one, check its seating and power, or the VM's passthrough."
        known = " of a known kind" if node.devices else ""
        yield Observation("note", "bus", f"no accelerator{known} is on the PCI bus", step)
    if host.container:
        step = "If cards are missing, give them to the container: `--gpus all`, or `--device`."
        yield Observation("note", "host", "this is a container", step)
    for cordon in (cordon for cordon in node.cordons if cordon.device is None):
        why = terms(cordon.reason, cordon.owner, cordon.until)
        text = f"the node is cordoned ({why})" if why else "the node is cordoned"
        step = f"Once the work that it is for is done, run `{lifting(cordon)}`."
        yield Observation("problem", "host", text, step)
    for warning in node.warnings:
        if warning.startswith(EXCLUDE_WARNING):
            step = "Correct the entry, unless it is for another node that shares these settings."
            yield Observation("note", "settings", warning, step)
        else:
            yield Observation("problem", "nodetally", warning, "Repair what it names.")


def _bus(vendor: Vendor, host: HostFacts, root: Path) -> Iterator[Observation]:
    for card in host.cards.get(vendor.name, ()):
        text = (
            f"{card.address} [{card.vendor:04x}:{card.device:04x}], driver {card.driver or 'none'}"
        )
        if version := card.driver and read_text(
            root / "sys/module" / card.driver.lower() / "version"
        ):
            text += f" {version}"
        if vendor.is_passed_through(card):
            yield Observation("note", f"{vendor.name} bus", text, "It is set aside for a guest.")
        elif vendor.is_driven(card):
            yield Observation("ok", f"{vendor.name} bus", text)
        else:
            step = (
                f"Load and bind {' or '.join(vendor.drivers) or 'its driver'}; see the kernel log."
            )
            yield Observation("problem", f"{vendor.name} bus", text, step)


def _device_nodes(vendor: Vendor, probe: ProbeStatus, root: Path) -> Iterator[Observation]:
    subject = f"{vendor.name} files"
    # While the probe works, what this user lacks is no fault of the node's.
    level: Literal["note", "problem"] = "note" if probe.can_tell else "problem"
    names = sorted({n for p in vendor.device_nodes for n in glob.glob(p, root_dir=root / "dev")})
    if vendor.device_nodes and not names:
        text = f"there is no /dev/{' or /dev/'.join(vendor.device_nodes)}"
        step = "Load the driver, and run the vendor's own tool once as root to create them."
        yield Observation(level, subject, text, step)
    for name in names:
        try:
            status = (root / "dev" / name).stat()
        except OSError:
            continue
        text = f"/dev/{name} {stat.filemode(status.st_mode)} {status.st_uid}:{status.st_gid}"
        if os.access(root / "dev" / name, os.R_OK | os.W_OK):
            yield Observation("ok", subject, text)
        else:
            step = f"Add the user {os.getuid()} to the group {status.st_gid}, or allow the device."
            yield Observation(level, subject, f"{text}, which this user cannot open", step)


def _probe(probe: ProbeStatus) -> Observation:
    facts = {
        "library": probe.library,
        "driver": probe.driver_version,
        "runtime": probe.runtime_version,
    }
    words = [probe.state, probe.message, *(f"{name} {v}" for name, v in facts.items() if v)]
    level: Literal["ok", "problem"] = "ok" if probe.can_tell else "problem"
    return Observation(level, f"{probe.name} probe", ", ".join(filter(None, words)), probe.remedy)


def _variables(vendor: Vendor, environ: Mapping[str, str]) -> Iterator[Observation]:
    for name in vendor.mask_variables:
        if name in environ:
            text = f"{name}={environ[name]!r} is set here"
            yield Observation(
                "note", f"{vendor.name} mask", text, "Unset it to offer every device."
            )


def _device(device: Device) -> Iterator[Observation]:
    faulty = device.in_capacity and device.health not in (Health.HEALTHY, Health.DEGRADED)
    for reason in device.reasons:
        yield Observation("problem" if faulty else "note", device.id, reason.message, reason.remedy)
    if device.occupancy is Occupancy.LEFTOVER and not device.has_reason("leftover_memory"):
        text, step = "memory is in use, and no process holds it", "It is a reason if it lasts."
        yield Observation("note", device.id, text, step)
    persistent = device.readings.get("persistence_mode")
    if persistent == 0:
        step = "Start the vendor's persistence daemon; without it, each start takes seconds."
        yield Observation("note", device.id, "persistence mode is off", step)
    if not device.reasons:
        mode = ", persistence mode is on" if persistent else ""
        yield Observation("ok", device.id, f"{device.product or 'it'} is on offer{mode}")


def _kernel_log(node: Node) -> Observation:
    subject, status = "kernel log", node.kernel_log
    if status.state is LogState.OFF:
        return Observation("note", subject, "it is not read", "Set `kernel_log = true`.")
    if status.state is LogState.UNREADABLE:
        step = "Faults that only the log tells of are missed. Grant CAP_SYSLOG and /dev/kmsg."
        return Observation("note", subject, status.note, step)
    if status.lost_records:
        text = f"{status.lost_records} record(s) were overwritten before they could be read"
        return Observation("note", subject, text, "Find what floods it, with `dmesg`.")
    return Observation("ok", subject, "it is read")


def _own_health(node: Node, settings: Settings) -> Iterator[Observation]:
    troubled = {reason.subject for reason in node.reasons}
    for port in node.ports:
        if port.id not in troubled:
            rate = (
                f", {port.rate_bits_per_second / 1e9:g} Gb/s" if port.rate_bits_per_second else ""
            )
            yield Observation("ok", f"port {port.id}", f"{port.state or 'unreadable'}{rate}")
    for name, check in settings.checks.items():
        if cause := obstacle(check):
            yield Observation("problem", f"check {name}", cause, "Correct its `command`.")
    for run in node.checks:
        if run.state is CheckState.PENDING:
            step = "A daemon runs it; so does `nodetally run-checks`."
            yield Observation("note", f"check {run.name}", "it has not run yet", step)
        elif run.name not in troubled:
            yield Observation("ok", f"check {run.name}", run.message or run.state)
    for place, reason in enumerate(node.reasons):
        is_fault = place == 0 and node.health is Health.UNHEALTHY
        yield Observation("problem" if is_fault else "note", "node", reason.message, reason.remedy)
