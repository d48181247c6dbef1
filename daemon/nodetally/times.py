"""Times as text."""

from datetime import UTC, datetime


def timestamp(moment: datetime) -> str:
    """RFC 3339, in UTC, to the millisecond."""
    return moment.astimezone(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def epoch_timestamp(seconds: float) -> str:
    """The timestamp of a stored time. That may lie past the year 9999, which no datetime holds."""
    return timestamp(datetime.fromtimestamp(seconds if 0 <= seconds < 2**37 else 2**37, UTC))


def spoken(seconds: float) -> str:
    """A length of time for people: `40 s`, `12 min` or `3 h 5 min`."""
    hours, minutes = divmod(int(seconds) // 60, 60)
    parts = [f"{count} {unit}" for count, unit in ((hours, "h"), (minutes, "min")) if count]
    return " ".join(parts) or f"{seconds:.2g} s"
