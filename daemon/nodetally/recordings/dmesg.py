"""A kernel log as `dmesg` or `journalctl -k` prints it."""

import contextlib
import re
from datetime import UTC, datetime
from itertools import pairwise
from typing import NamedTuple

_ISO = r"[0-9]{4}-[0-9]{2}-[0-9]{2}[T ][0-9:]{8}(?:[.,][0-9]+)?(?:Z|[+-][0-9:]{4,5})?"
_SHORT = r"\w+\.? +[0-9]+ [0-9:]{8}(?:\.[0-9]+)?|[0-9]{10}\.[0-9]+"
# Only dmesg writes a time in exactly this form. Any program's log may use other ISO times.
_DMESG_ISO = r"[0-9-]{10}T[0-9:]{8},[0-9]{6}[+-][0-9:]{4,5}"
_LINE = re.compile(
    # The level, from -r or --decode.
    r"(?:<(?P<priority>[0-9]{1,4})>|(?P<facility>[a-z0-9]+) *:[a-z]+ *: )?"
    # The journal's and syslog's time, which the kernel's own may follow.
    rf"(?:(?P<syslog>(?:\w+ )?{_ISO}(?: [A-Z]+)?|{_SHORT}) \S+ kernel: )?"
    r"(?:\[ *(?P<uptime>[0-9]{1,10}\.[0-9]+)(?: <[ 0-9.]+>)?\]"
    r"(?: ?\[ *[TC][0-9]+\])? (?:\S+ kernel: )?"
    rf"|\[(?P<ctime>[^\]]{{8,24}}:[0-9]{{2}} [0-9]{{4}})\] |(?P<iso>{_DMESG_ISO}) "
    r"|(?P<relative>\[(?:\w+ ?[0-9]+ [0-9:]{5}| *\+[0-9.]+)\]) )?"
)
_COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
_BOOT = re.compile(r"-- (Boot [0-9a-f]+|Reboot) --")
_LEVELS = 8
_DISORDER_SECONDS = 60


class Line(NamedTuple):
    """A message, with as much of its time as the format gives."""

    message: str
    uptime: float | None
    time: datetime | None


def read_lines(text: str) -> list[Line] | None:
    """The kernel's own lines of the last boot; None if the text is no kernel log."""
    lines: list[Line] = []
    is_log = is_open = False
    for raw, start in _oldest_first(_COLOURS.sub("", text).splitlines()):
        message, uptime = start.string[start.end() :], float(start["uptime"] or "nan")
        # A syslog's lines are in order, so a falling uptime shows a reboot whose
        # line was filtered out.
        has_fallen = (
            start["syslog"] and lines and uptime < (lines[-1].uptime or 0) - _DISORDER_SECONDS
        )
        is_first = start.end() and message.startswith("Linux version ")
        if _BOOT.match(start.string) or is_first or has_fallen:
            lines.clear()
        if not start.end():
            if is_open and raw[:1].isspace() and message:
                # The rest of a message of several lines, joined as /dev/kmsg would give it.
                joined = f"{lines[-1].message}\\x0a{message}"[:1024]
                lines[-1] = lines[-1]._replace(message=joined)
            else:
                is_open = False
            continue
        is_log = True
        is_open = int(start["priority"] or 0) < _LEVELS and start["facility"] in (None, "kern")
        if is_open:
            lines.append(Line(message, uptime if start["uptime"] else None, _time(start)))
    return lines if is_log else None


def _oldest_first(lines: list[str]) -> list[tuple[str, re.Match[str]]]:
    """Each line with its beginning parsed. `journalctl -r` and `tac` put the newest first."""
    parsed = [(line, start) for line in lines if (start := _LINE.match(line.strip()))]
    # Within a month, the digits of any of these times are in order.
    stamps = (s["syslog"] or s["iso"] or s["uptime"] for _, s in parsed)
    keys = [[*map(int, re.findall(r"[0-9]{1,18}", stamp))] for stamp in stamps if stamp]
    falls = sum((later < earlier) - (later > earlier) for earlier, later in pairwise(keys))
    # One fall may be a reboot, or a new month.
    return parsed[::-1] if falls > 1 else parsed


def ages(lines: list[Line]) -> list[float]:
    """How many seconds before the log's last line each was written; 0 if it does not say."""
    uptime = next((line.uptime for line in reversed(lines) if line.uptime is not None), 0)
    end = last_time(lines)

    def age(line: Line) -> float:
        if line.uptime is not None:
            return uptime - line.uptime
        return (end - line.time).total_seconds() if end and line.time else 0

    return [max(age(line), 0) for line in lines]


def last_time(lines: list[Line]) -> datetime | None:
    """When the log ends, if it gives dates with a year."""
    return next((line.time for line in reversed(lines) if line.time), None)


def _time(start: re.Match[str]) -> datetime | None:
    """A time with no zone is taken as UTC. The journal's short form has no year, so no date."""
    with contextlib.suppress(ValueError):
        if start["ctime"]:
            return datetime.strptime(start["ctime"], "%a %b %d %H:%M:%S %Y").replace(tzinfo=UTC)
        if iso := re.search(_ISO, start["iso"] or start["syslog"] or ""):
            time = datetime.fromisoformat(iso[0])
            return time if time.tzinfo else time.replace(tzinfo=UTC)
    return None
