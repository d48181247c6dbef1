"""What faults have cost a fleet, from the past of its series in Prometheus."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nodetally import rules
from nodetally.rules import Effect
from nodetally.times import epoch_timestamp

_MOST_STEPS, _COARSE_STEPS = 10_000, 200
_REPEATS = 2
# These reasons keep work off a device because of its node.
_OF_NODE = ("node_unhealthy", "drained")
# Jobs run on through a pause, and nothing shows which do. So a pause alone is not counted.
_PAUSED = ("paused", "let_go")

_BY = "max by (instance, device)"
_SAME = "and on (instance, device)"
_OUT = f"(nodetally_device_allocatable == 0 {_SAME} nodetally_device_in_capacity == 1)"
# A good device loses nothing while a job still runs on it.
_BUSY = f"{_BY} (nodetally_device_idle == 0 {_SAME} {_OUT})"
_REASONS = f"max by (instance, device, code) (nodetally_device_reason {_SAME} {_OUT})"
_OFFERED = "nodetally_device_allocatable"
_RETURNS = f"{_BY} ({_OFFERED} == 1 unless {_OFFERED} offset %ds == 1)"
_CORDONED = "max by (instance) (nodetally_node_cordoned == 1)"
_DRAINED = (
    f"{_BY} (nodetally_device_allocatable == 1"
    ' and on (instance) nodetally_node_reason{code=~"drained|left_unclean"}'
    f" {_SAME} nodetally_device_idle == 1)"
)
# The parts of a split card share its hours.
_PARTS = (
    'max by (instance, device, parent) (nodetally_device_info{parent!=""}'
    f" and on (instance) ({_OUT} or {_DRAINED}))"
)
_OFTEN = f"{_BY} (nodetally_device_recent_faults >= {_REPEATS})"
_FAULTS = (
    f"{_OFTEN} * on (instance, device) group_left (serial)"
    " topk by (instance, device) (1, nodetally_device_hardware_info)"
    f" or on (instance, device) {_OFTEN}"
)


class Track(NamedTuple):
    """One series of a range query: its values by the number of the step."""

    labels: Mapping[str, str]
    values: Mapping[int, float]


class Window(NamedTuple):
    """Steps count from 1, and the last lies at `end`. Each stands for the time before it."""

    end: float
    steps: int
    step: float

    @classmethod
    def before(cls, end: float, seconds: float, most_steps: int = _MOST_STEPS) -> "Window":
        """Steps are whole seconds."""
        step = math.ceil(seconds / most_steps)
        return cls(end, max(round(seconds / step), 1), step)

    def time_of(self, number: int) -> float:
        """The time of a step."""
        return self.end - (self.steps - number) * self.step


@dataclass(frozen=True)
class Loss:
    """The hours that one reason has cost."""

    cause: str
    gpu_hours: float
    devices: int


@dataclass(frozen=True)
class RepairTimes:
    """How long cards were out for a fault. One that began before the window is not timed."""

    repaired: int
    still_out: int
    median_seconds: float | None
    p90_seconds: float | None
    longest_seconds: float | None


@dataclass(frozen=True)
class Offender:
    """A card that keeps failing. `faults` is its highest count for 30 days."""

    node: str
    device: str
    serial: str | None
    faults: int


@dataclass(frozen=True)
class Losses:
    """What `fleet --since` prints. No hour is in more than one `Loss`."""

    since: str
    until: str
    step_seconds: float
    lost_gpu_hours: float
    # Devices that were out for a reason of their own or of their driver.
    lost: tuple[Loss, ...]
    # Good devices that sat idle because their node was out.
    stranded: tuple[Loss, ...]
    # Nothing is known of these, so they are in no loss.
    unscraped_node_hours: float
    time_to_repair: RepairTimes
    repeat_offenders: tuple[Offender, ...]


# Runs an expression over a window.
Query = Callable[[str, Window], Iterable[Track]]
_Key = tuple[str, str]


def losses(query: Query, window: Window, down: str, names: Mapping[str, str]) -> Losses:
    """`down` is the expression for targets that do not answer; `names` has each instance's node."""

    def steps(expression: str) -> defaultdict[_Key, set[int]]:
        found: defaultdict[_Key, set[int]] = defaultdict(set)
        for track in query(expression, window):
            found[_key(track)] |= track.values.keys()
        return found

    causes: defaultdict[_Key, dict[int, str]] = defaultdict(dict)
    for track in sorted(query(_REASONS, window), key=lambda track: _rank(track.labels["code"])):
        causes[_key(track)] |= dict.fromkeys(track.values, track.labels["code"])
    for key, numbers in steps(_DRAINED).items():
        causes[key] = dict.fromkeys(numbers, "drained") | causes[key]
    busy, cordoned, unscraped = steps(_BUSY), steps(_CORDONED), steps(down)
    cards = _Shares(query(_PARTS, window))
    lost, stranded = _Tally(), _Tally()
    faults: defaultdict[_Key, set[int]] = defaultdict(set)
    for key, by_step in causes.items():
        for number, code in by_step.items():
            card, share = cards.of(key, number)
            if _is_fault(code):
                faults[card].add(number)
            elif number in busy[key] or code in _PAUSED:
                continue
            is_nodes = code in _OF_NODE or (code == "cordoned" and number in cordoned[key[0], ""])
            (stranded if is_nodes else lost).add(code, card, share * window.step / 3600)
    # Only a return to the offer ends an outage. A reboot, or a gap in the data, does not.
    returns: defaultdict[_Key, set[int]] = defaultdict(set)
    for key, numbers in steps(_RETURNS % window.step).items():
        returns[cards.of(key, 0)[0]] |= numbers
    outages = [o for card in faults for o in _outages(faults[card], returns[card], window)]
    return Losses(
        since=epoch_timestamp(window.time_of(0)),
        until=epoch_timestamp(window.end),
        step_seconds=window.step,
        lost_gpu_hours=round(sum([*lost.hours.values(), *stranded.hours.values()]), 4),
        lost=lost.rows(),
        stranded=stranded.rows(),
        unscraped_node_hours=round(sum(map(len, unscraped.values())) * window.step / 3600, 4),
        time_to_repair=_times(outages, window),
        repeat_offenders=_offenders(query, window, names),
    )


def _key(track: Track) -> _Key:
    return track.labels.get("instance", ""), track.labels.get("device", "")


def _is_fault(code: str) -> bool:
    """A mild reason is the gravest of a device that is out only if `[policy]` has raised it."""
    effect = rules.rule_for(code, {}).effect
    return effect >= Effect.UNHEALTHY or (effect <= Effect.DEGRADED and code not in _OF_NODE)


def _rank(code: str) -> tuple[float, bool, bool, str]:
    """The highest gets the hour. An Xid says more than the request for a reset that follows it."""
    is_aftermath = code in ("recovering", "repair_failed", *_OF_NODE)
    # A pause gets the hour before a mild reason, which keeps no device out, and after a cordon.
    effect = Effect.DEGRADED + 0.5 if code in _PAUSED else rules.rule_for(code, {}).effect
    return effect, not is_aftermath, code.startswith("xid_"), code


class _Shares:
    """Which card each device is a part of, and how large a part."""

    def __init__(self, tracks: Iterable[Track]) -> None:
        self._parents: dict[_Key, _Key] = {}
        self._counts: defaultdict[_Key, Counter[int]] = defaultdict(Counter)
        for track in tracks:
            parent = self._parents[_key(track)] = _key(track)[0], track.labels["parent"]
            self._counts[parent].update(track.values.keys())

    def of(self, key: _Key, number: int) -> tuple[_Key, float]:
        card = self._parents.get(key, key)
        return card, 1 / (self._counts[card][number] or 1) if card != key else 1


class _Tally:
    def __init__(self) -> None:
        self.hours: defaultdict[str, float] = defaultdict(float)
        self._cards: defaultdict[str, set[_Key]] = defaultdict(set)

    def add(self, cause: str, card: _Key, hours: float) -> None:
        self.hours[cause] += hours
        self._cards[cause].add(card)

    def rows(self) -> tuple[Loss, ...]:
        ranked = sorted(self.hours.items(), key=lambda row: (-row[1], row[0]))
        return tuple(Loss(code, round(hours, 4), len(self._cards[code])) for code, hours in ranked)


def _outages(faulty: set[int], returns: set[int], window: Window) -> Iterator[range]:
    """Each outage lasts from a fault until the card is offered again, or else past the window."""
    end = 0
    for first in sorted(faulty):
        if first >= end:
            later = (number for number in returns - faulty if number > first)
            yield range(first, end := min(later, default=window.steps + 1))


def _times(outages: Sequence[range], window: Window) -> RepairTimes:
    ended = [outage for outage in outages if outage.stop <= window.steps]
    seconds = sorted(len(outage) * window.step for outage in ended if outage.start > 1)
    if not seconds:
        return RepairTimes(0, len(outages) - len(ended), None, None, None)
    p90 = seconds[math.ceil(0.9 * len(seconds)) - 1]
    median = statistics.median(seconds)
    return RepairTimes(len(seconds), len(outages) - len(ended), median, p90, seconds[-1])


def _offenders(query: Query, window: Window, names: Mapping[str, str]) -> tuple[Offender, ...]:
    """The daemon counts these itself, so it has also seen the faults between two steps."""
    found = []
    for track in query(
        _FAULTS, Window.before(window.end, window.steps * window.step, _COARSE_STEPS)
    ):
        instance, device = _key(track)
        most = int(max(track.values.values()))
        found.append(
            Offender(names.get(instance, instance), device, track.labels.get("serial"), most)
        )
    return tuple(sorted(found, key=lambda card: (-card.faults, card.node, card.device)))
