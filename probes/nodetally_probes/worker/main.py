"""A worker's life: open one vendor's library, serve the daemon's requests, shut it down."""

import contextlib
import json
import os
import pkgutil
import select
import signal
import sys
import threading
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import BinaryIO

from nodetally_probes import taps
from nodetally_probes.api import Notify, Options, Probe, ProbeState, Vendor
from nodetally_probes.linux import device_files
from nodetally_probes.linux.bus import bus_only_probe
from nodetally_probes.vendors import load_vendor
from nodetally_probes.worker import protocol
from nodetally_probes.worker.devices import Slots
from nodetally_probes.worker.requests import Requests, failure_of


def run(name: str, output: BinaryIO) -> None:
    """Serve the daemon on standard input and `output` until told to stop."""
    lock = threading.Lock()

    def send(message: protocol.Message) -> None:
        # A daemon that is gone must not keep the library from being shut down.
        with lock, contextlib.suppress(BrokenPipeError):
            output.write(protocol.encode(message))
            output.flush()

    _watch_for_stop()
    opening = json.loads(sys.stdin.readline() or "{}")
    if opening.get("version") != protocol.VERSION:
        # The daemon of every release knows this state, and drains nothing for it.
        send(protocol.Failed(ProbeState.STARTING, "nodetally was upgraded; restart the daemon"))
        return
    options, vendor = Options(**opening["options"]), load_vendor(name)
    # The daemon takes a death before this message for trouble of our own, not the library's.
    send(protocol.Calling(None))
    try:
        with (
            taps.installed(_tap(options)),
            open_probe(vendor, options, lambda event: send(protocol.Announced(event))) as probe,
            contextlib.closing(Requests(Slots(vendor, probe, options, send), send)) as requests,
        ):
            send(protocol.Opened(requests.devices.listens))
            for line in sys.stdin:
                requests.start(protocol.Request(**json.loads(line)))
    except (Exception, SystemExit) as error:  # The isolation boundary: this is others' code.
        send(failure_of(error))


def _tap(options: Options) -> taps.Tap:
    if options.tape_folder is None:
        return taps.current
    from nodetally_probes.taps.recorder import Recorder

    return Recorder(Path(options.tape_folder), options.root, options.vendor)


def open_probe(vendor: Vendor, options: Options, notify: Notify) -> AbstractContextManager[Probe]:
    """The probe of a vendor, or the one that knows a card from the bus alone."""
    target = "nodetally_probes.vendors.demo:opened" if options.simulated else vendor.probe
    if target is None:
        return contextlib.nullcontext(bus_only_probe(vendor, options))
    if options.copy_device_files and vendor.has_library:
        containers = vendor.quirks.containers
        controls = [f.removeprefix("/dev/") for f in containers.control_files] if containers else []
        device_files.copy_from(options.root / "dev", (*vendor.device_nodes, *controls))
    opened: AbstractContextManager[Probe] = pkgutil.resolve_name(target)(options, notify)
    return opened


def _watch_for_stop() -> None:
    """Arrange to stop on SIGTERM or when the daemon hangs up, even from inside a hung call."""

    def on_sigterm(*_: object) -> None:
        # The handler ends the input rather than raising, so that nothing can interrupt the
        # library's shutdown.
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)

    def on_hangup(pipe: int) -> None:
        poller = select.poll()
        poller.register(pipe, select.POLLHUP)
        poller.poll()
        time.sleep(protocol.STOP_GRACE_SECONDS)
        if os.getpgrp() == os.getpid():
            os.killpg(0, signal.SIGKILL)
        os._exit(1)

    signal.signal(signal.SIGTERM, on_sigterm)
    threading.Thread(target=on_hangup, args=(os.dup(0),), daemon=True).start()
