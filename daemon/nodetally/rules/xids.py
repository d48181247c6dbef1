"""The rules for the vendors' numbered errors: `xid_N` and `eid_NNNN`."""

import re

from nodetally.rules.logged import LOGGED
from nodetally.rules.rule import (
    REBOOT_AND_INSPECT,
    RESET_OR_REBOOT,
    WHEN_LINKED,
    WHEN_RESET,
    Effect,
    Rule,
)

# The classes follow NVIDIA's Xid catalogue of October 2025, which gives two actions for each Xid:
# one to take at once, and one to investigate it.

# The catalogue says to restart the program and to debug it. NVIDIA's device plugin
# adds 43, 45, 68 and 109.
APPLICATION_XIDS = (11, 13, 25, 31, 32, 43, 45, 68, 69, 80, 109)
# The catalogue says to ignore these. A row that awaits remapping (63) is read from the GPU anyway.
IGNORED_XIDS = (
    *(14, 37, 38, 44, 63, 66, 67, 92, 93, 106, 107, 108, 121, 137, 141, 152, 153, 157, 160, 161),
)
# The catalogue says to reset the GPU or restart the machine. The procedure for 48
# ends in a reset too.
FATAL_XIDS = {
    46: "the GPU stopped processing",
    48: "double-bit memory error",
    62: "microcontroller halt",
    64: "row remapping failed",
    79: "fallen off the bus",
    95: "uncontained memory error",
    110: "security fault",
    119: "GSP timed out",
    120: "GSP error",
    136: "link training failed",
    140: "unrecovered memory error",
    143: "initialization failed",
    151: "key rotation failed",
    155: "NVLink software error",
    156: "resource retirement",
    158: "fatal timeout",
}
# Any other Xid degrades its GPU for a while. These are the meanings that an operator may meet.
OTHER_XIDS = {
    54: "auxiliary power is not connected",
    63: "a memory row is marked for remapping",
    74: "NVLink error",
    78: "a virtual GPU could not start",
    92: "high rate of corrected memory errors",
    94: "contained memory error",
    **dict.fromkeys(range(144, 151), "NVLink error"),
    154: "the recovery action has changed",
}

# The Xids of link faults, whether the code alone is fatal, or its log line or
# `[policy]` makes it so.
LINK_XIDS = (74, 136, *range(144, 151), 155)
LOOK_UP = "If it recurs, look it up in NVIDIA's Xid catalogue."
_REMEDIES = {
    54: "Check the card's power cables.",
    78: "Install a guest driver that suits the host's vGPU driver.",
    79: REBOOT_AND_INSPECT,
    151: "Drain and restart the virtual machine.",
}

_XID = re.compile(r"xid_([1-9][0-9]{0,2})")


def xid_rule(code: str) -> Rule | None:
    """The rule for an Xid's code; None for any other code."""
    if not (match := _XID.fullmatch(code)):
        return None
    xid = int(match[1])
    words = FATAL_XIDS.get(xid) or OTHER_XIDS.get(xid)
    meaning = f"Xid {xid}: {words}" if words else f"Xid {xid}"
    # `ends` applies once the Xid is latched. An Xid that is only an event ends by itself.
    ends = WHEN_LINKED if xid in LINK_XIDS else WHEN_RESET
    if xid in FATAL_XIDS:
        return Rule(Effect.UNHEALTHY, meaning, _REMEDIES.get(xid, RESET_OR_REBOOT), ends, True)
    effect = Effect.IGNORE if xid in (*APPLICATION_XIDS, *IGNORED_XIDS) else Effect.DEGRADED
    remedy = _REMEDIES.get(xid, LOOK_UP)
    return Rule(effect, meaning, remedy, ends, True)


def eid_rule(code: str) -> Rule | None:
    """The rule for the code of an EID, which is in hexadecimal; None for any other code."""
    if not (match := re.fullmatch(r"eid_([0-9a-f]{4})", code)):
        return None
    return LOGGED["driver_error"]._replace(meaning=f"The driver has logged EID 0x{match[1]}")
