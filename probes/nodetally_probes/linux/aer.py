"""The kernel's lines on PCIe errors. An address stands for a function and all below it."""

import re
from collections.abc import Sequence

from nodetally_probes.api.log import ADDRESS, Signal

_LINE = re.compile(
    rf"[\w-]+ {ADDRESS}: (?=AER: |DPC: |PCIe Bus Error|device recovery |\[)(?:AER: )?(?P<text>.*)"
)
# Older kernels say "Uncorrected", and leave out "message" and "from".
_ERROR = (
    r"(?:Multiple |PCIe Bus Error: severity=)?Uncorrect(?:able|ed) \((?P<severity>[\w-]+)\)"
    rf"(?:,| error (?:message )?received(?::| from) {ADDRESS})"
)
# Where the firmware handles errors first, it gives the severity, and in a later line the address.
_FROM_FIRMWARE = re.compile(
    rf"\{{[0-9]+\}}\[Hardware Error\]: +(?:event severity: (?P<severity>\w+)|device_id: {ADDRESS})"
)
_ENUMERATED = r"\[[0-9a-f]{4}:[0-9a-f]{4}\] type 00 "
_OFF_THE_BUS = ("pcie_fatal", "probe_failed", "fell_off_bus", "xid_79")


def is_about_pcie(message: str) -> bool:
    """Whether a line may bear on what an `AerReader` makes of a later one."""
    return bool(_FROM_FIRMWARE.match(message) or _LINE.match(message))


class AerReader:
    """Reads one log in order, since what a failed recovery means depends on the error before it."""

    def __init__(self) -> None:
        # Whether the error that awaits its outcome at an address was fatal. An error from the
        # firmware is kept under None until a later line names its device.
        self._is_fatal: dict[str | None, bool] = {}

    def __call__(self, message: str) -> Sequence[Signal]:
        if line := _FROM_FIRMWARE.match(message):
            if line["severity"]:
                self._is_fatal = {None: line["severity"] == "fatal"}
            elif self._is_fatal.pop(None, False):
                return [Signal("pcie_fatal", address=line["address"])]
        elif line := _LINE.match(message):
            return self._read(line["address"], line["text"])
        return ()

    def _read(self, address: str, text: str) -> Sequence[Signal]:
        if error := re.match(_ERROR, text):
            is_fatal = error["severity"] == "Fatal"
            # A root port passes on the errors of all that is below it, network cards included. So
            # another device's fatal error must not outweigh a mild one that awaits its outcome.
            self._is_fatal[address] = is_fatal and self._is_fatal.get(address, True)
            address = error["address"] or address
            self._is_fatal[address] = is_fatal
        elif text.startswith("DPC: containment event"):
            is_fatal = True
        elif text.startswith("device recovery failed"):
            # Recovery from a non-fatal error "fails" wherever a driver has no handler for it.
            is_fatal = self._is_fatal.pop(address, self._is_fatal.pop(None, False))
        elif text.startswith("device recovery successful"):
            # A fatal error that a root port has passed on may have its outcome at another address.
            self._is_fatal = {
                a: False for a, fatal in self._is_fatal.items() if a != address and not fatal
            }
            return [Signal(address=address, cures=("pcie_fatal",))]
        else:
            return (
                [Signal(address=address, cures=_OFF_THE_BUS)] if re.match(_ENUMERATED, text) else ()
            )
        return [Signal("pcie_fatal", address=address)] if is_fatal else ()
