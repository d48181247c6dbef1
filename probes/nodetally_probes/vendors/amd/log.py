"""The log lines of amdgpu. A job's timeout or a reset's start is ignored: its outcome counts."""

import re
from collections.abc import Sequence

from nodetally_probes.api.log import ADDRESS, Kind, Signal, drm_bound, table_reader

# The lines of an error event have its number in place of the second `amdgpu: `.
_CARD = rf"amdgpu {ADDRESS}: (?:amdgpu: )?(?:\{{[0-9]+\}} ?)?(?:\[drm\] )?(?:\*ERROR\* )?"
# This pattern leaves out the line with the total, which follows the line with the new errors.
_UNCORRECTED = (
    rf"{_CARD}(?:socket: [0-9]+, die: [0-9]+,? )?[1-9][0-9]* (?:new )?"
    r"uncorrectable hardware errors detected in (?P<block>\w+) block"
)
_CURED_BY_RESET = ("reset_failed", "fatal_error", "fell_off_bus")
_CURED_BY_RELOAD = ("bad_page_limit", "ecc_uncorrected", "ras_uncorrected", "pcie_fatal")
_CARRIES_ON = Signal("bad_pages_tolerated", cures=("bad_page_limit",))

_read_others = table_reader(
    ("amdgpu ", "[drm] "),
    {
        rf"{_CARD}GPU reset\([0-9]+\) succeeded!": Signal(cures=_CURED_BY_RESET),
        rf"{_CARD}GPU reset(?:\([0-9]+\) failed| end with ret = -)": Signal("reset_failed"),
        rf"{_CARD}(?:ASIC reset failed|GPU Recovery Failed)": Signal("reset_failed"),
        rf"{_CARD}device lost from bus": Signal("fell_off_bus"),
        rf"{_CARD}uncorrectable hardware error ?\(ERREVENT": Signal("fatal_error"),
        rf"{_CARD}(?:Saved bad pages [0-9]+ reaches|RAS records:[0-9]+ exceed) threshold": Signal(
            "bad_page_limit", provisional=True
        ),
        rf"{_CARD}(?!.*[Pp]rocess).*bad_page_threshold = -1": _CARRIES_ON,
        # Later kernels say this instead.
        rf"{_CARD}Please consult AMD Service Action Guide": _CARRIES_ON,
        rf"{_CARD}RAS records:[0-9]+ exceeds 90%": Signal("bad_pages_near_limit", Kind.EVENT),
        drm_bound("amdgpu"): Signal(cures=(*_CURED_BY_RESET, *_CURED_BY_RELOAD)),
    },
)


def read_line(message: str) -> Sequence[Signal]:
    """What a message says of AMD's GPUs."""
    if message.startswith("amdgpu ") and (found := re.match(_UNCORRECTED, message)):
        code = "ecc_uncorrected" if found["block"] == "umc" else "ras_uncorrected"
        return [Signal(code, kind, found["address"]) for kind in (Kind.HARMLESS, Kind.STATE)]
    return _read_others(message)
