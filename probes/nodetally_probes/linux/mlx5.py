"""The lines with which the driver of ConnectX adapters tells that their firmware has failed."""

import re
from collections.abc import Sequence

from nodetally_probes.api.log import ADDRESS, Signal

# Errors and warnings begin with the function's name, its line and a process id.
_LINE = re.compile(rf"mlx5_core {ADDRESS}: (?:\w+:[0-9]+:\(pid [0-9]+\): +)?(?P<text>.*)")
_FAILED = re.compile(
    r"device's health compromised - reached miss count"
    r"|.* timeout\. Will cause a leak of a command resource"
    r"|synd 0x[0-9a-f]+: (?:unrecoverable hardware|firmware internal) error"
    r"|Fatal error [0-9]+ detected"
    r"|health recovery (?:failed|flow aborted)"
)
# The driver prints the version each time that it starts the adapter. If that start then fails,
# it says so in a later line.
_CURED = ("health recovery succeeded", "firmware version: ")


def read_line(message: str) -> Sequence[Signal]:
    """What a message says of a network adapter."""
    if line := _LINE.match(message):
        if _FAILED.match(line["text"]):
            return [Signal("adapter_failed", of_node=True, part=line["address"])]
        if line["text"].startswith(_CURED):
            return [Signal(cures=("adapter_failed",), of_node=True, part=line["address"])]
    return ()
