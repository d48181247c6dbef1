"""The list of sources. A new source is attached here."""

from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec

from nodetally.api import Node
from nodetally.engine.engine import Engine
from nodetally.facts.faults import Findings
from nodetally.merge.ports import PORTS
from nodetally.rules import RULES, By
from nodetally.settings import Settings
from nodetally.sources import pods
from nodetally.sources.checks.source import CheckSource
from nodetally.sources.host.source import HostSource
from nodetally.sources.kernel_log.source import KernelLogSource
from nodetally.sources.marks import MarkSource
from nodetally.sources.polled import Polled
from nodetally.sources.ports import PortScanner
from nodetally.sources.services import ServiceWatch
from nodetally.sources.slurm import read_drain
from nodetally.sources.source import Publish, Source
from nodetally.sources.workers.source import Surroundings, VendorSource
from nodetally.system.clock import Clock
from nodetally_probes.api import Vendor
from nodetally_probes.vendors import all_vendors, broken_plugins
from nodetally_probes.vendors.demo import SIMULATED_VENDORS

MARKS = "operators' marks"


def attach_sources(
    engine: Engine,
    *,
    resident: bool,
    vendor_source: Callable[[Vendor, Surroundings, Publish], Source] = VendorSource,
) -> None:
    """`resident` is false for a command. A capture and a replay bring a `vendor_source`."""
    settings, clock = engine.settings, engine.clock
    host = engine.attach("host scan", partial(HostSource, settings, clock))
    marks = engine.attach(
        MARKS, partial(MarkSource, settings, clock, engine.calendar, lambda: engine.is_owner)
    )
    surroundings = Surroundings(settings, clock, host, marks, engine.store.node, resident)
    for name in SIMULATED_VENDORS if settings.demo else all_vendors():
        engine.attach(name, partial(vendor_source, all_vendors()[name], surroundings))
    if settings.kernel_log and not settings.demo:
        engine.attach("kernel log", partial(KernelLogSource, settings, clock, host.scanned))
    if not settings.demo:
        ports = PortScanner(settings, clock, lambda: engine.state.ports)
        _poll(engine, PORTS, f"reading {ports.folder}", ports.scan)
        read = partial(read_drain, settings.unclean_file, settings.drained_file)
        _poll_findings(engine, "Slurm's drain", f"reading {settings.unclean_file}", read)
        for name, vendor in all_vendors().items():
            if service := vendor.quirks.service:
                watch = ServiceWatch(settings.host_root, service, partial(_has_cards, engine, name))
                _poll_findings(engine, service.unit, f"looking for {service.unit}", watch.look)
    # Without the extra `kubernetes`, pods are named from their processes alone.
    if settings.processes and not settings.demo and find_spec("grpc"):
        socket = settings.pod_resources_socket or settings.host_root / pods.SOCKET
        ask = partial(pods.read_assignments, socket, settings.deadline)
        _poll(engine, "kubelet", f"asking the kubelet at {socket}", ask)
    for name, check in settings.checks.items():
        engine.attach(f"check {name}", partial(CheckSource, name, check, clock))
    for name, trouble in broken_plugins().items():
        engine.warn(f"plug-in {name}", trouble)


def _has_cards(engine: Engine, vendor: str) -> bool:
    return any(card.vendor == vendor for card in engine.state.cards)


def _poll_findings(engine: Engine, name: str, what: str, read: Callable[[], Findings]) -> None:
    """Make a source of a function whose findings become the node's faults."""

    def checked() -> Findings:
        # A bug in a source must show as that source's failure, and not as a fault of the node.
        for fault in (findings := read()).found:
            if By.LOOK not in RULES[fault.code].ends.by:
                raise ValueError(f"the rule of {fault.code} must end `until_gone`")
        return findings

    _poll(engine, name, what, checked)


def _poll(engine: Engine, name: str, what: str, read: Callable[[], object]) -> None:
    settings = engine.settings
    source = partial(Polled, what, read, engine.clock)
    engine.attach(name, partial(source, interval=settings.interval, deadline=settings.deadline))


async def look_once(settings: Settings, environ: Mapping[str, str]) -> Node | None:
    """The node after one poll of every source; None if the host cannot be scanned."""
    engine = Engine(settings, environ, Clock(), is_owner=False, is_one_look=True)
    attach_sources(engine, resident=False)
    await engine.poll()
    return engine.store.node()
