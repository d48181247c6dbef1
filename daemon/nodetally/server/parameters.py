"""Telling a slip in a query parameter's name from a parameter that is the client's own."""

import re
from collections.abc import Collection

from nodetally.text import closest

# What other tools call our parameters.
_SYNONYMS = {
    "count": "count num number n qty quantity amount fraction share milli",
    "memory": "memory mem vram ram hbm gb gib mb mib bytes",
    "type": "type types model product sku name kind",
    "vendor": "vendor maker brand manufacturer",
}
_MEANINGS = {word: name for name, words in _SYNONYMS.items() for word in words.split()}
_DEVICE = re.compile(r"(?:n|num)?(?:[gthnx]pu|dcu|device|card|chip|accelerator)s?")
_FILLERS = {"min", "minimum", "max", "free", "per", "of", "required", "needed", "size", "node"}
# By themselves, these words may be about anything.
_VAGUE = (["name"], ["kind"])


def meant_by(name: str, known: Collection[str]) -> str | None:
    """The known parameter that `name` is a misspelling of, or another word for."""
    words = re.findall(r"[a-z0-9]+", re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
    telling = [word for word in words if word not in _FILLERS]
    meanings = {_MEANINGS.get(word) for word in telling if not _DEVICE.fullmatch(word)}
    # `num_gpus` is a count and `gpu_vram` is memory, but `job_name` is neither.
    if telling and telling not in _VAGUE and None not in meanings:
        meant = next((ours for ours in ("memory", "type", "vendor") if ours in meanings), "count")
        if meant in known:
            return meant
    return closest(name, known)
