"""An AMD GPU's error counts and bad pages, from amdgpu's `ras` folder."""

import re
from collections import Counter
from typing import NamedTuple

from nodetally_probes.api import Condition, Finding
from nodetally_probes.linux.sysfs import list_names, read_text

_MEMORY, _BAD_PAGES = "umc", "gpu_vram_bad_pages"
# The driver uses the name `aca_<block>` for every block when it reports errors through ACA.
_BLOCK_FILE = re.compile(r"(\w+)_err_count|aca_(\w+)")
# A deferred error is an uncorrected one whose data nothing has used yet.
_ERRORS = {"ue": "uncorrected", "de": "deferred"}
# The third flag, `R`, marks a page that was retired, which is no fault.
_PAGE_FLAGS = {"P": Finding.REMAP_PENDING, "F": Finding.RETIREMENT_FAILED}
# Each read queries the hardware, so a clean block other than memory is read once in so many polls.
_ROTATION = 6

FINDINGS = (Finding.ECC_UNCORRECTED, Finding.RAS_UNCORRECTED, *_PAGE_FLAGS.values())


class Errors(NamedTuple):
    """What the folder adds to a card's report."""

    readings: dict[str, int | None]
    conditions: list[Condition]
    unchecked: list[Finding]


class Ras:
    """One card's folder, and the last answer of each block in it."""

    def __init__(self, device: str) -> None:
        self._folder = f"{device}/ras"
        self._polls = 0
        # None stands for a read that failed, or a file that has gone.
        self._counts: dict[str, Counter[str] | None] = {}

    def read(self) -> Errors:
        """Read every block at first. Later, a clean block other than memory is read in turns."""
        self._refresh()
        memory = self._counts.get(_MEMORY)
        errors = Errors(
            {
                "ecc_corrected_errors": None if memory is None else memory.get("ce"),
                "ecc_uncorrected_errors": None if memory is None else memory["ue"],
            },
            [],
            [],
        )
        outside_memory = []
        for block, counts in sorted(self._counts.items()):
            if counts is None:
                errors.unchecked.extend(_decided_by(block))
            elif block == _BAD_PAGES:
                errors.conditions.extend(
                    Condition(finding, f"pages: {counts[flag]}")
                    for flag, finding in _PAGE_FLAGS.items()
                    if counts[flag]
                )
            elif block != _MEMORY:
                outside_memory += [
                    f"{block}: {counts[key]} {word}" for key, word in _ERRORS.items() if counts[key]
                ]
            elif counts["de"]:
                # The reading `ecc_uncorrected_errors` already reports `ue`.
                deferred = Condition(Finding.ECC_UNCORRECTED, f"{counts['de']} deferred")
                errors.conditions.append(deferred)
        if outside_memory:
            errors.conditions.append(Condition(Finding.RAS_UNCORRECTED, ", ".join(outside_memory)))
        return errors

    def _refresh(self) -> None:
        files: dict[str, list[str]] = {block: [] for block in self._counts}
        for name in list_names(self._folder):
            if name == _BAD_PAGES:
                files[name] = [name]
            elif found := _BLOCK_FILE.fullmatch(name):
                files.setdefault(found[1] or found[2], []).append(name)
        self._polls += 1
        for turn, (block, names) in enumerate(sorted(files.items()), self._polls):
            last = self._counts.get(block)
            clean = last is not None and not any(last[key] for key in (*_ERRORS, *_PAGE_FLAGS))
            if block == _MEMORY or not clean or turn % _ROTATION == 0:
                answers = (_parse(block, read_text(f"{self._folder}/{name}")) for name in names)
                self._counts[block] = next((a for a in answers if a is not None), None)


def _decided_by(block: str) -> tuple[Finding, ...]:
    if block == _BAD_PAGES:
        return tuple(_PAGE_FLAGS.values())
    return (Finding.ECC_UNCORRECTED if block == _MEMORY else Finding.RAS_UNCORRECTED,)


def _parse(block: str, text: str | None) -> Counter[str] | None:
    if text is None:
        return None
    if block == _BAD_PAGES:
        return Counter(re.findall(r": (\w)$", text, re.MULTILINE))
    # During a reset the file holds a sentence instead of counts.
    counts = {key: int(n) for key, n in re.findall(r"^(\w\w): (\d+)$", text, re.MULTILINE)}
    return Counter(counts) if "ue" in counts else None
