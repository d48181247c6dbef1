"""The node for a terminal. Text from devices goes in as `Text`, so it is never read as markup."""

import sys
from collections.abc import Iterable, Iterator

from rich.console import Console, Group, RenderableType
from rich.table import Column, Table
from rich.text import Text

from nodetally.api import Device, Health, Node, Port, Reason
from nodetally.api.node import workloads_of
from nodetally.text import printable
from nodetally_probes.api import ProbeState, Process

_COLOURS = {
    Health.HEALTHY: "green",
    Health.DEGRADED: "yellow",
    Health.UNKNOWN: "magenta",
    Health.UNHEALTHY: "bold red",
    Health.MISSING: "bold red",
}


def console() -> Console:
    """In a pipe, lines are never wrapped, so that grep finds them whole."""
    return Console(width=None if sys.stdout.isatty() else 1000, highlight=False)


def text(content: object, style: str = "") -> Text:
    """A cell or a line."""
    return Text("-" if content is None else printable(str(content)), style)


def table(headings: str, rows: Iterable[Iterable[object]]) -> Table:
    """Plain columns. A heading that ends in `>` is aligned to the right."""
    columns = (
        Column(name.rstrip(">"), justify="right" if name.endswith(">") else "left", overflow="fold")
        for name in headings.split()
    )
    result = Table(*columns, box=None, pad_edge=False, padding=(0, 2, 0, 0), header_style="bold")
    for row in rows:
        result.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    return result


def gibibytes(amount: float) -> str:
    """Memory for people."""
    return f"{amount / 2**30:.1f} GiB"


def overview(node: Node) -> Group:
    """Everything that `show` prints."""
    return Group(*_sections(node))


def devices(some: Iterable[Device]) -> Table:
    """A table with one row for each item."""
    headings = "DEVICE VENDOR TYPE HEALTH OFFERED MEMORY> LOAD> TEMP> POWER> CLOCK> THROTTLE"
    return table(headings, map(_device_row, some))


def processes(some: Iterable[Device]) -> Iterator[RenderableType]:
    """A table of those on the devices, and of the pods whose processes cannot be seen."""
    rows = []
    for device in some:
        rows += [_process_row(device.id, process) for process in device.processes or ()]
        unseen = (workload for workload, own in workloads_of(device).items() if not own)
        rows += [[device.id, None, None, None, f"pod {w.namespace}/{w.pod}", None] for w in unseen]
    if rows:
        yield ""
        yield table("DEVICE PID> USER COMMAND WORKLOAD MEMORY>", rows)


def explained(reason: Reason) -> Iterator[RenderableType]:
    """The lines below a reason's code."""
    yield text(f"  {reason.message}.")
    if reason.since:
        yield text(f"  Since: {reason.since}")
    yield text(f"  Remedy: {reason.remedy}")
    # Again on lines of their own, since a command that is wrapped cannot be pasted.
    yield from (text(f"    {command}") for command in reason.commands)


def _sections(node: Node) -> Iterator[RenderableType]:
    resources = node.resources
    title = text(f"Node {resources.node}", "bold")
    if resources.simulated:
        title.append("  SIMULATED: these devices do not exist", "bold yellow")
    if node.health is not Health.HEALTHY:
        title.append(text(f"  {node.health.upper()}", _COLOURS.get(node.health, "")))
    if resources.cordoned:
        title.append(text(f"  CORDONED {node.cordon_reason}", "bold red"))
    if not node.enforce:
        title.append("  NOT ENFORCED: schedulers take nothing out", "bold yellow")
    yield from (title, text(f"Verdict: {node.verdict}: {node.why}"), "")
    yield table(
        "RESOURCE CAPACITY> ALLOCATABLE>",
        (
            [
                name,
                *(
                    gibibytes(n) if name == "memory" else n
                    for n in (total, resources.allocatable[name])
                ),
            ]
            for name, total in resources.capacity.items()
        ),
    )
    if node.devices:
        yield from ("", devices(node.devices))
    yield from processes(node.devices)
    if node.ports:
        yield from ("", table("PORT LAYER STATE RATE> FLAPS>", map(_port_row, node.ports)))
    if node.checks:
        rows = ([check.name, check.state, check.message] for check in node.checks)
        yield from ("", table("CHECK STATE MESSAGE", rows))
    yield from _reasons(node)
    yield ""
    yield from _probes(node)
    if resources.labels:
        yield from ("", text("Labels", "bold"))
        yield from (text(f"  {key}={value}") for key, value in resources.labels.items())


def _device_row(device: Device) -> list[object]:
    def reading(name: str, form: str) -> str | None:
        value = device.readings.get(name)
        return None if value is None else form.format(value)

    used, clock = device.readings.get("memory_used_bytes"), device.readings.get("clock_hertz")
    memory = device.memory_bytes and f"{device.memory_bytes / 2**30:.0f}G"
    return [
        device.id,
        device.vendor,
        device.type,
        text(device.health, _COLOURS.get(device.health, "")),
        "yes" if device.allocatable else "no",
        f"{used / 2**30:.0f}/{memory}" if memory and used is not None else memory,
        reading("utilization_ratio", "{:.0%}"),
        reading("temperature_celsius", "{:.0f}C"),
        reading("power_watts", "{:.0f}W"),
        clock and f"{clock / 1e6:.0f}MHz",
        ",".join(device.throttle_reasons or ()) or None,
    ]


def _process_row(device: str, process: Process) -> list[object]:
    name = f"{process.namespace}/{process.pod}" if process.pod else process.workload
    workload = name and f"{process.workload_kind} {name}"
    memory = None if process.memory_bytes is None else gibibytes(process.memory_bytes)
    return [device, process.pid, process.user, process.command, workload, memory]


def _port_row(port: Port) -> list[object]:
    rate = port.rate_bits_per_second and f"{port.rate_bits_per_second / 1e9:g} Gb/s"
    return [port.id, port.link_layer, port.state, rate, port.flaps]


def _reasons(node: Node) -> Iterator[RenderableType]:
    """Each distinct reason once, with the devices that carry it. The node's own come first."""
    carriers: dict[Reason, list[str]] = {reason: ["the node"] for reason in node.reasons}
    for device in node.devices:
        for reason in device.reasons:
            carriers.setdefault(reason, []).append(device.id)
    for reason, ids in carriers.items():
        yield ""
        yield text(f"{reason.code}: {', '.join(ids)}", "bold")
        yield from explained(reason)


def _probes(node: Node) -> Iterator[RenderableType]:
    idle = [probe.name for probe in node.probes if probe.state is ProbeState.NO_HARDWARE]
    for probe in node.probes:
        if probe.name not in idle:
            driver = probe.driver_version and f"driver {probe.driver_version}"
            facts = ", ".join(filter(None, (probe.state, driver, probe.message)))
            yield text(f"Probe {probe.name}: {facts}", "" if probe.can_tell else "bold red")
            yield from (text(f"  Note: {note}") for note in probe.notes)
    if idle:
        yield text(f"No hardware: {', '.join(idle)}", "dim")
    if node.kernel_log.note:
        yield text(f"Note: {node.kernel_log.note}", "dim")
