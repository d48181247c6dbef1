"""Making text from devices and settings safe for labels, logs and terminals."""

import difflib
import re
import zlib
from collections.abc import Iterable, Sequence

MAX_LABEL = 63
_NAME = re.compile(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?")
_DNS_PART = re.compile(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?")


def is_label_value(text: str) -> bool:
    """Whether both Ray and Kubernetes accept it."""
    return not text or _NAME.fullmatch(text) is not None


def is_label_key(text: str) -> bool:
    """Whether both Ray and Kubernetes accept it."""
    prefix, slash, name = text.rpartition("/")
    return (is_dns_name(prefix) or not slash) and _NAME.fullmatch(name) is not None


def is_dns_name(text: str) -> bool:
    """Whether it can name an object in Kubernetes."""
    return len(text) <= 253 and all(map(_DNS_PART.fullmatch, text.split(".")))


def as_label(text: str, most: int = MAX_LABEL) -> str:
    """The nearest valid label value. One that must be cut ends in a checksum, to stay distinct."""
    label = re.sub(r"-*[^A-Za-z0-9._-]+-*", "-", text).strip("-._")
    if len(label) > most or (text and not label):
        label = f"{label[: most - 9]}-{zlib.crc32(text.encode(errors='replace')):08x}".lstrip("-")
    return label


def printable(text: str) -> str:
    """One line with no control characters, which are shown as escapes."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def listed(items: Sequence[str], most: int = 4) -> str:
    """The first few items on one line, and how many more there are."""
    more = [f"{len(items) - most} more"] if len(items) > most else []
    return printable("; ".join([*items[:most], *more]))


def shortened(text: str, most: int) -> str:
    """The start of a text that is too long."""
    return text if len(text) <= most else f"{text[: most - 3]}..."


def closest(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The choice that a misspelt word most likely means."""
    by_lower = {choice.lower(): choice for choice in choices}
    found = difflib.get_close_matches(word.lower(), by_lower, n=1, cutoff=cutoff)
    return by_lower[found[0]] if found else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    choices = list(choices)
    if match := closest(word, choices):
        return f"did you mean {match}?"
    return f"choose from {', '.join(choices)}" if choices else "there is none to choose from"
