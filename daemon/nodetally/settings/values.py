"""Readers for single values. Each raises ValueError with the cause in the user's terms."""

import ipaddress
import json
import os
import re
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from nodetally import rules, text
from nodetally.api import parse_bytes, parse_quantity
from nodetally.api.node import LABEL_PREFIX, TYPE_LABEL, TYPE_PREFIX
from nodetally.api.quantity import MAX_COUNT, parse_duration
from nodetally_probes.api.pci import parse_address
from nodetally_probes.vendors import all_vendors, broken_plugins

# Ray refuses a larger total.
_MAX_CUSTOM = 10**14
_RESOURCE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._:/-]{0,252}")
_UUID = re.compile(r"(?:[a-z]+-)?[0-9a-z]{8}(?:-?[0-9a-z]+)+")


class EntryError(ValueError):
    """A wrong value, with the path of keys to it from where it was raised."""

    def __init__(self, keys: tuple[str, ...], cause: object) -> None:
        super().__init__(str(cause))
        self.keys = keys


class Address(NamedTuple):
    """Where to listen."""

    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def reachable(self) -> "Address":
        """The address at which a client on this host finds the listener."""
        # `::` takes IPv4 as well, and many containers have no `::1`.
        return self._replace(host="127.0.0.1") if self.host in ("0.0.0.0", "::") else self


def detected_resources() -> tuple[str, ...]:
    """The names of the resources that nodetally finds by itself."""
    return tuple(dict.fromkeys(["CPU", "memory", *(v.resource for v in all_vendors().values())]))


def address(value: object) -> Address:
    """`host:port`, with an IPv6 host in brackets."""
    match = re.fullmatch(r"(?:\[([^]]+)\]|([A-Za-z0-9._-]+)):([0-9]{1,5})", str(value).strip())
    if match is None or int(match[3]) > 65535:
        raise ValueError(f'{value!r} is not host:port, like "127.0.0.1:24790" or "[::]:24790"')
    host = str(ipaddress.IPv6Address(match[1])) if match[1] else match[2]
    return Address(host, int(match[3]))


def duration(value: object) -> float:
    """Seconds, from a millisecond to a day."""
    seconds = parse_duration(value)
    if not 0.001 <= seconds <= 86400:
        raise ValueError(f"{value} is not between 1ms and 24h")
    return seconds


def duration_or_zero(value: object) -> float:
    """A duration as `duration` reads it, or 0 for no wait."""
    return duration(value) if parse_duration(value) else 0.0


def path(value: object) -> Path:
    """An absolute path, so that workers and later commands mean the same one."""
    if not isinstance(value, str | Path) or not str(value).strip() or "\0" in str(value):
        raise ValueError(f"{value!r} is not a path")
    try:
        return Path(value).expanduser().absolute()
    except RuntimeError:
        raise ValueError(f"{value!r} names a home folder that does not exist") from None


def directory(value: object) -> Path:
    """A folder that exists."""
    if not os.path.isdir(found := path(value)):
        raise ValueError(f"{found} is not a folder")
    return found


def auto_or_bool(value: object) -> object:
    """Turn `"auto"` into None, and leave the rest to be read as a boolean."""
    return None if str(value).strip().lower() == "auto" else value


def count(value: object) -> int:
    """A whole number of devices or polls."""
    amount = parse_quantity(value, most=1024)
    if amount != int(amount):
        raise ValueError(f"{value} is not a whole number")
    return int(amount)


def device_names(value: object) -> tuple[str, ...]:
    """UUIDs and PCI addresses in lower case: a list, or text that commas separate."""
    if isinstance(value, str):
        value = json.loads(value) if value.lstrip().startswith("[") else value.split(",")
    if not isinstance(value, list | tuple):
        raise ValueError(f"{value!r} is not a list of UUIDs or PCI addresses")
    return tuple(_device_name(str(item)) for item in value if str(item).strip())


def _device_name(given: str) -> str:
    name = given.strip().lower()
    card, dash, suffix = name.partition("-")
    if found := parse_address(card):
        return f"{found}{dash}{suffix}"
    if re.fullmatch(r"[0-9a-z]{7,20}", name) and (name.isdecimal() or not _UUID.fullmatch(name)):
        raise ValueError(
            f"{given} may be a serial, which a board's GPUs can share; "
            f"give the UUID that `nodetally show {given}` prints"
        )
    if name.isdecimal():
        raise ValueError(f"{given} is an index, which can shift; give a UUID or a PCI address")
    if len(name) > 128 or not (_UUID.fullmatch(name) or re.fullmatch(r"(gpu|mig)-[\w-]+", name)):
        raise ValueError(f"{given!r} is neither a UUID nor a PCI address like 0000:18:00.0")
    return name


def detected_amount(name: str, value: object) -> Decimal:
    """An amount of a resource that nodetally detects."""
    # The name may be that of a broken plug-in's resource, and that must not stop the daemon.
    if name not in detected_resources() and not broken_plugins():
        raise ValueError(f"not a detected resource; {text.suggest(name, detected_resources())}")
    return Decimal(parse_bytes(value)) if name == "memory" else parse_quantity(value, MAX_COUNT)


def custom_amount(name: str, value: object) -> Decimal:
    """An amount of a resource that the operator declares."""
    taken = {known.lower(): known for known in detected_resources()}
    if name.lower() in taken:
        raise ValueError(f"{taken[name.lower()]} is detected; to offer less of it, use [limits]")
    if name.lower().startswith(TYPE_PREFIX):
        raise ValueError("types are detected; to name one differently, use [types]")
    if name.lower() == "object_store_memory" or name.lower().startswith("node:"):
        raise ValueError("Ray keeps this name for itself")
    if not _RESOURCE_NAME.fullmatch(name):
        raise ValueError("a resource's name is made of letters, digits and ._:/-")
    return parse_quantity(value, _MAX_CUSTOM)


def label(key: str, value: object) -> str:
    """A label that both Ray and Kubernetes accept."""
    if isinstance(value, dict):
        raise ValueError('a key that holds a dot needs quotes: "example.com/rack" = "r12"')
    rule = "at most 63 letters, digits and -_., with a letter or digit at each end"
    if not text.is_label_key(key):
        raise ValueError(f"a label's key is an optional lower-case DNS name and /, then {rule}")
    if key.startswith(LABEL_PREFIX) or key == TYPE_LABEL:
        raise ValueError("nodetally sets this label itself")
    written = str(value).lower() if isinstance(value, bool) else str(value)
    if not text.is_label_value(written):
        raise ValueError(f"{written!r} is not a valid label value: {rule}")
    return written


def type_name(_product: str, value: object) -> str:
    """A type, which is also used as a label's value."""
    if not isinstance(value, str) or not value or not text.is_label_value(value):
        raise ValueError(f"{value!r} is not a type: at most 63 letters, digits and -_.")
    return value


def expected_count(vendor: str, value: object) -> int:
    """How many cards a vendor should have, or how many network ports should be active."""
    _check_vendor(vendor, "infiniband")
    return count(value)


def effect(code: str, value: object) -> str:
    """What a finding should cost."""
    adjustable = [name for name, rule in rules.RULES.items() if rule.adjustable]
    if (rule := rules.default_rule(code)) is None:
        # The nearest spelling of an Xid would be another Xid, which is another fault.
        if xid := re.fullmatch(r"(?i)(?:xid)?[ _-]?0*([1-9][0-9]{0,2})", code):
            raise ValueError(f"unknown reason code; did you mean xid_{xid[1]}?")
        if "xid" in code.lower():
            raise ValueError("unknown reason code; for an Xid, write xid_ and its number")
        raise ValueError(f"unknown reason code; {text.suggest(code, adjustable)}")
    if not rule.adjustable:
        raise ValueError("this reason cannot be overridden")
    if value not in (choices := ("ignore", "degraded", "unhealthy")):
        raise ValueError(f"{value!r} is not an effect; {text.suggest(str(value), choices)}")
    return str(value)


def probe_table(vendor: str, value: object) -> dict[str, str]:
    """One vendor's table under `[probes]`."""
    _check_vendor(vendor)
    if not isinstance(value, dict):
        raise ValueError("this must be a table")
    if vendor not in all_vendors():
        return {}
    readers = all_vendors()[vendor].settings
    table = {}
    for key, item in value.items():
        if key not in readers:
            raise EntryError((key,), f"unknown setting; {text.suggest(key, readers)}")
        try:
            table[key] = readers[key](item)
        except ValueError as error:
            raise EntryError((key,), error) from None
    return table


def check_name(value: object) -> str:
    """A site check's name, which is also used as a label's value."""
    if not isinstance(value, str) or not value or not text.is_label_value(value):
        raise ValueError("a check's name is at most 63 letters, digits and -_.")
    return value


def command(value: object) -> tuple[str, ...]:
    """A program and its arguments: a list, or in a variable or a flag that list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = json.loads(value)
    if not isinstance(value, list | tuple) or not value or not value[0]:
        raise ValueError('no shell runs it, so give a list: ["/path/to/program", "argument"]')
    for word in value:
        if not isinstance(word, str) or "\0" in word:
            raise ValueError(f"each word must be text in quotes, and {word!r} is not")
    if "/" in value[0] and not os.path.isabs(value[0]):
        raise ValueError(f"{value[0]} depends on the working folder; give its whole path")
    return tuple(value)


def card_command(value: object) -> tuple[str, ...]:
    """A command in which `{uuid}` and `{address}` stand for a card's UUID and PCI address."""
    words = command(value)
    # `${name}` is a shell's variable, and not a placeholder of ours.
    for name in re.findall(r"(?<!\$)\{\s*\w+\s*\}", " ".join(words)):
        if name not in ("{uuid}", "{address}"):
            raise ValueError(f"{name} would not be filled in; only {{uuid}} and {{address}} are")
    return words


def _check_vendor(name: str, *others: str) -> None:
    if name not in (*all_vendors(), *broken_plugins(), *others):
        raise ValueError(f"unknown vendor; {text.suggest(name, [*all_vendors(), *others])}")
