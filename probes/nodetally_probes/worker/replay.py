"""A replay's worker: it runs the real probes on recorded calls, and loads no vendor's library.

Each line of its input is one poll: the `options`, the `calls` that were made since the vendor's
last poll, and the `slots` to read, or null for all. Each line of its output is that poll's replies.
"""

import json
import sys
from collections import defaultdict
from dataclasses import replace
from typing import BinaryIO

from nodetally_probes import taps
from nodetally_probes.api import Options, ProbeError
from nodetally_probes.taps.player import Player
from nodetally_probes.vendors import load_vendor
from nodetally_probes.worker import protocol
from nodetally_probes.worker.devices import Slots
from nodetally_probes.worker.main import open_probe
from nodetally_probes.worker.requests import failure_of


def run(output: BinaryIO) -> None:
    """Serve until the input ends."""
    players: defaultdict[str, Player] = defaultdict(Player)
    for line in sys.stdin:
        poll = json.loads(line)
        options = Options(**poll["options"])
        try:
            players[options.vendor].learn(poll["calls"])
            with taps.installed(players[options.vendor]):
                try:
                    replies = _poll(options, poll["slots"])
                except ProbeError:
                    # After a hang or a crash, the recorded worker opened the library another way.
                    replies = _poll(replace(options, cautious=True), poll["slots"])
        except Exception as error:  # The isolation boundary: a recording may hold anything.
            replies = [failure_of(error)]
        output.write(protocol.encode(replies))
        output.flush()


def _poll(options: Options, slots: list[str] | None) -> list[protocol.Message]:
    """The probe is opened anew each time, so that it remembers no answer of an earlier poll."""
    vendor = load_vendor(options.vendor)
    with open_probe(vendor, options, lambda event: None) as probe:
        devices = Slots(vendor, probe, options, lambda message: None)
        listed = devices.answer(protocol.Request("list"))
        assert isinstance(listed, protocol.Listed)
        chosen = listed.listing.slots if slots is None else slots
        reads = (protocol.Request("read", slot, wake=True) for slot in chosen)
        return [listed, *map(devices.answer, reads)]
