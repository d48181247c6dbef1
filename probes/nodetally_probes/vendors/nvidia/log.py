"""The lines of NVIDIA's kernel modules."""

import re
from collections.abc import Sequence

from nodetally_probes.api.log import ADDRESS, Kind, Signal, table_reader
from nodetally_probes.vendors.nvidia.recovery import RECOVERY_ACTIONS

# The address has no function, and a MIG instance's numbers may follow it.
_XID = r"NVRM: Xid \((?:PCI:)?([0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2})[^)]*\): ([0-9]{1,3}),"
_NVLINK_XIDS, _RECOVERY_XID = range(144, 151), 154
# These texts follow the process's name in a line, so the last match is the driver's own.
_SEVERITY = r".*\b(Fatal|Nonfatal) +XC[0-9] +i[0-9] +Link\b"
_ACTIONS = r".*recovery action changed from 0x([0-9a-f]{1,8}) \([^()]*\) to 0x([0-9a-f]{1,8})\b"

_CURED_BY_RESET = ("xid_", "ecc_double_bit", "init_failed", "reset_required", "recovery_advised")
_CURED_BY_RELOAD = (*_CURED_BY_RESET, "reboot_required", "nvswitch_fatal", "pcie_fatal")
_OF_ALL_GPUS = {
    r"NVRM: (?:\w+: )?uvm encountered global fatal error": Signal("reboot_required"),
    r"nvidia-uvm: \S+ \S+ Encountered a global fatal error": Signal("reboot_required"),
    # The address is the switch's. One GPU that falls off the bus raises this on several switches.
    r"nvidia-nvswitch[0-9]+: SXid \([^)]*\): [0-9]+, Fatal,": Signal(
        "nvswitch_fatal", of_node=True
    ),
    # As the module loads, it prints this line before it probes the cards, and the next line after.
    r"nvidia-nvlink: Nvlink Core is being initialized": Signal(
        cures=(*_CURED_BY_RELOAD, "probe_failed")
    ),
    r"NVRM: loading NVIDIA UNIX": Signal(cures=_CURED_BY_RELOAD),
}
_of_one_gpu = table_reader(
    ("NVRM: ",),
    {
        # The Xid that goes with this line is not always printed.
        rf"NVRM: GPU (?:at )?{ADDRESS}:? (?:GPU )?has fallen off the bus": Signal("xid_79"),
        rf"NVRM: The NVIDIA GPU {ADDRESS}.*fallen off the bus": Signal("probe_failed"),
        rf"NVRM: GPU {ADDRESS}: (?:RmInitAdapter|rm_init_adapter) failed": Signal(
            "init_failed", retried=True
        ),
    },
)


def read_line(message: str) -> Sequence[Signal]:
    """What a message says of NVIDIA's GPUs."""
    if not message.startswith(("NVRM: ", "nvidia-")):
        return ()
    if found := re.match(_XID, message):
        return _xid(found[1], int(found[2]), message)
    of_all = [signal for pattern, signal in _OF_ALL_GPUS.items() if re.match(pattern, message)]
    return of_all or _of_one_gpu(message)


def _xid(address: str, xid: int, message: str) -> list[Signal]:
    code = f"xid_{xid}"
    if xid in _NVLINK_XIDS and (severity := re.match(_SEVERITY, message)):
        return [Signal(code, Kind.FATAL if severity[1] == "Fatal" else Kind.HARMLESS, address)]
    actions = re.match(_ACTIONS, message) if xid == _RECOVERY_XID else None
    if actions and (change := _recovery(address, int(actions[1], 16), int(actions[2], 16))):
        return [Signal(code, Kind.HARMLESS, address), change]
    return [Signal(code, Kind.EVENT, address)]


def _recovery(address: str, *change: int) -> Signal | None:
    """The actions' names vary between drivers, and their numbers do not."""
    old, new = (RECOVERY_ACTIONS[n].finding.value if n in RECOVERY_ACTIONS else "" for n in change)
    if not new and (change[1] or not old):
        return None
    if old == "reset_required" and not new:
        return Signal(address=address, cures=_CURED_BY_RESET)
    # Only the old action that the line names is over. For example, uvm's call for a reboot stands.
    return Signal(new, address=address, cures=(old,) if old not in ("", new) else ())
