"""One device in full, and the history, for a terminal."""

from collections.abc import Iterator, Sequence

from rich.console import Group, RenderableType
from rich.table import Table

from nodetally.api import Device, Event, Node, Workload
from nodetally.cli import tables
from nodetally.cli.tables import table, text
from nodetally.outputs.ticket import facts_of


def history(events: Sequence[Event]) -> Table:
    """One row for each event."""
    rows = ([_clock(e.time), e.subject, e.state, " ".join(_particulars(e))] for e in events)
    return table("TIME(UTC) SUBJECT STATE WHAT", rows)


def device(node: Node, found: Device, events: Sequence[Event]) -> Group:
    """All that a vendor's ticket asks for."""
    return Group(*_sections(node, found, events))


def _sections(node: Node, device: Device, events: Sequence[Event]) -> Iterator[RenderableType]:
    simulated = " (simulated)" * node.resources.simulated
    yield text(f"Device {device.id} of {node.resources.node}{simulated}", "bold")
    facts = facts_of(device)
    yield from (text(f"  {name:19}{'-' if fact is None else fact}") for name, fact in facts.items())
    for reason in device.reasons:
        yield from ("", text(reason.code, "bold"), *tables.explained(reason))
    if readings := [(name, value) for name, value in device.readings.items() if value is not None]:
        yield from ("", table("READING VALUE>", readings))
    family = [d for d in node.devices if device.id in (d.id, d.parent)]
    if len(family) > 1:
        yield from ("", tables.devices(family[1:]))
    yield from tables.processes(family)
    yield from ("", history(events) if events else text("No events.", "dim"))


def _clock(time: str) -> str:
    return time[:19].replace("T", " ")


def _particulars(event: Event) -> Iterator[str]:
    if event.message:
        yield f"{event.message.removesuffix('.')}."
    if event.by:
        yield f"By {event.by}."
    if event.workloads:
        yield f"On it: {', '.join(map(_named, event.workloads))}."
    if event.serial:
        yield f"Serial {event.serial}."


def _named(workload: Workload) -> str:
    name = f"{workload.namespace}/{workload.pod}" if workload.pod else workload.id
    if name is None:
        return workload.user or "an unknown process"
    return f"{workload.kind} {name}" + (f" ({workload.user})" if workload.user else "")
