"""How `state.json` lays out faults and episodes in format 1, which earlier releases must read.

Format 1 has a list for each kind of reporter, with names of its own for some fields. An earlier
release passes over the lists and the fields that it does not know.
"""

import re
from typing import Any

from nodetally.facts.faults import EVENT, FAILURE, LATCH, READING

_LIST_OF = {LATCH: "latches", READING: "findings", FAILURE: "failures"}
_OF_SOURCES = "source_findings"
# 0.2.0 takes a code that it does not know for a fatal one, so these go where it does not look.
_LATER = "later_faults"
_LATER_CODES = (
    *("crippled", "slow", "off_baseline", "port_errors"),
    *("adapter_failed", "adapter_pcie", "fabric_manager_down", "drained", "left_unclean"),
)
# Each list's own names for the fields of a `Fault`.
_NAMES = {
    "latches": {"subject": "card", "since": "time", "detail": "line"},
    "findings": {"subject": "card"},
    _OF_SOURCES: {"subject": "device"},
    "failures": {},
    _LATER: {},
}
# The fields in which a list has null for "none".
_NULLS = {("findings", "part"), (_OF_SOURCES, "subject")}


def to_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """A `State`, given as JSON data, as it is stored."""
    stored: dict[str, Any] = state | {name: [] for name in _NAMES}
    for fault in stored.pop("faults"):
        if fault["source"] != EVENT:
            name = _LIST_OF.get(fault["source"], _OF_SOURCES)
            name = _LATER if fault["code"] in _LATER_CODES else name
            del fault["announced_at"]
            fault |= {key: None for key in fault if (name, key) in _NULLS and not fault[key]}
            stored[name].append({_NAMES[name].get(key, key): v for key, v in fault.items()})
    stored["episodes"] = [{"card": card, **flaps} for card, flaps in state["episodes"].items()]
    return stored


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """The reverse. Raises LookupError, TypeError or AttributeError for data of another shape."""
    faults = []
    sources = {name: source for source, name in _LIST_OF.items()}
    for name, names in _NAMES.items():
        ours = {theirs: key for key, theirs in names.items()}
        for entry in stored.get(name, ()):
            fields = {ours.get(key, key): v for key, v in entry.items() if v is not None}
            faults.append({"source": sources.get(name), **fields})
    faults.sort(key=lambda fault: fault["source"])
    episodes = {entry["card"]: entry for entry in stored.get("episodes", ())}
    # Earlier releases kept a card's number of links only in the words of its fault.
    links = {
        fault["subject"]: found[1]
        for fault in faults
        if (found := re.fullmatch(r"\d+ of (\d+) are up", fault.get("detail", "")))
    }
    return {"most_links_up": links} | stored | {"faults": faults, "episodes": episodes}
