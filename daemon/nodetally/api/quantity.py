"""Exact amounts (`0.4`, `"400m"`, `"16Gi"`) and durations (`5`, `"500ms"`, `"1m30s"`)."""

import re
from decimal import Decimal

_NUMBER = r"(?:[0-9]+\.?[0-9]*|\.[0-9]+)"
_QUANTITY = re.compile(rf"([+-]?{_NUMBER}(?:[eE][+-]?[0-9]{{1,3}})?) ?(m|[kKMGTP]B?|[KMGTP]iB?)?")
_FACTORS = {"": Decimal(1), "m": Decimal("0.001"), "k": Decimal(1000)}
for _power, _prefix in enumerate("KMGTP", 1):
    _FACTORS |= {_prefix: Decimal(1000**_power), f"{_prefix}i": Decimal(1024**_power)}
_SECONDS = {"ms": 0.001, "s": 1, "min": 60, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_DURATION_PART = re.compile(rf"({_NUMBER}) ?({'|'.join(_SECONDS)}) ?")
_MAX_LENGTH = 25
_MAX_DECIMALS = 6

MAX_COUNT = 10**6
MAX_BYTES = 2**50


def parse_quantity(value: object, most: int = MAX_BYTES) -> Decimal:
    """Read a number, with or without a Kubernetes suffix. Raises ValueError with the cause."""
    text = str(value).strip()
    match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_LENGTH else None
    if match is None:
        raise ValueError(
            f'{_quoted(text)} is not a quantity; write it like 2, 0.4, "400m" or "16Gi"'
        )
    amount = Decimal(match[1]) * _FACTORS[(match[2] or "").removesuffix("B")]
    if amount < 0:
        raise ValueError(f"{text} is negative")
    if amount > most:
        raise ValueError(f"{text} is more than the most allowed, {most}")
    # The amount must survive JSON and Prometheus unchanged, and both hold floats.
    if amount != round(amount, _MAX_DECIMALS) or exact(float(amount)) != amount:
        raise ValueError(f"{text} has too many digits; {_MAX_DECIMALS} decimals are the most")
    return abs(amount)


def parse_bytes(value: object) -> int:
    """Read an amount of memory. `1.1Gi` is rounded up to a byte; `500m` is refused as a typo."""
    amount = parse_quantity(value)
    if str(value).strip().endswith("m") or 0 < amount < 1:
        raise ValueError(f'{value} is a fraction of a byte; for megabytes write "M" or "Mi"')
    return int(amount.to_integral_value("ROUND_CEILING"))


def exact(number: float) -> Decimal:
    """The decimal that a JSON number was written as."""
    return Decimal(repr(number))


def plain(amount: Decimal | int) -> int | float:
    """A number for JSON: whole amounts stay integers."""
    return int(amount) if amount == int(amount) else float(amount)


def parse_duration(value: object) -> float:
    """Read seconds, from a bare number or from numbers with units."""
    text = str(value).strip().lower()
    if len(text) <= _MAX_LENGTH:
        if re.fullmatch(_NUMBER, text):
            return float(text)
        if text and not _DURATION_PART.sub("", text):
            return sum(float(n) * _SECONDS[unit] for n, unit in _DURATION_PART.findall(text))
    raise ValueError(f'{_quoted(text)} is not a duration; write it like 5, "5s", "500ms" or "1m"')


def _quoted(text: str) -> str:
    return repr(text if len(text) <= _MAX_LENGTH else f"{text[:_MAX_LENGTH]}...")
