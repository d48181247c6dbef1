"""Counting each card's faults across reboots and slots, to find those that keep failing.

An episode lasts from a card's withdrawal for a fault of its own until it is offered again.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace

from nodetally import rules
from nodetally.api import Device, Health, LogState
from nodetally.merge.cordons import in_force
from nodetally.merge.inputs import Inputs
from nodetally.rules import Effect
from nodetally.rules.faults import REPEAT_DAYS, REPEATS
from nodetally.state.records import Episodes
from nodetally.verdicts import NOT_OWN_FAULTS

_WINDOW_SECONDS = REPEAT_DAYS * 86400
_MOST_KEPT = 100
# A sound card shows these while its driver starts, so they count only once it has worked.
_AT_A_START = ("unavailable", "not_listed")


class EpisodeCounter:
    """Moves the stored episodes along in one merge."""

    def __init__(self, stored: Iterable[Episodes], inputs: Inputs) -> None:
        self._inputs = inputs
        self._by_card = {own.card: self._recent(own) for own in stored}
        self._cordoned = {name for m in in_force(inputs) for name in (m.device, m.uuid or m.device)}

    def count(self, card: str, devices: Sequence[Device], has_worked: bool) -> int:
        """How many a card has had lately. `devices` are the card and its partitions."""
        own = self._by_card.get(card) or Episodes(card)
        if not own.is_open and any(self._has_fault(device, has_worked) for device in devices):
            own = Episodes(card, (*own.began, self._inputs.epoch)[-_MOST_KEPT:], True)
        elif own.is_open and is_working(devices) and self._is_offered(own, devices[0].id):
            own = replace(own, is_open=False)
        self._by_card[card] = own
        return len(own.began)

    def all(self) -> tuple[Episodes, ...]:
        """What to store."""
        return tuple(own for own in self._by_card.values() if own.began or own.is_open)

    def expires_at(self) -> float:
        """The monotonic time at which a count falls."""
        first = min((at for own in self._by_card.values() for at in own.began), default=math.inf)
        return self._inputs.now + first + _WINDOW_SECONDS - self._inputs.epoch

    def _recent(self, own: Episodes) -> Episodes:
        began = tuple(at for at in own.began if at + _WINDOW_SECONDS > self._inputs.epoch)
        return replace(own, began=began)

    def _has_fault(self, device: Device, has_worked: bool) -> bool:
        if not device.own_fault:
            return False
        ignored = NOT_OWN_FAULTS if has_worked else (*NOT_OWN_FAULTS, *_AT_A_START)
        # The gravest reason comes first, and a log line may have made it graver than its rule.
        first, *others = (reason.code for reason in device.reasons)
        policy = self._inputs.settings.policy
        grave = (code for code in others if rules.rule_for(code, policy).effect >= Effect.UNHEALTHY)
        return any(code not in ignored for code in (first, *grave))

    def _is_offered(self, own: Episodes, id: str) -> bool:
        repeats = rules.rule_for("repeat_faults", self._inputs.settings.policy)
        if len(own.began) >= REPEATS and repeats.effect is Effect.UNHEALTHY:
            return False
        has_read_log = self._inputs.kernel_log.state is not LogState.STARTING
        return has_read_log and self._cordoned.isdisjoint((None, own.card, id))


def is_working(devices: Sequence[Device]) -> bool:
    """Whether a card and all of its partitions could take work."""
    return all(device.health in (Health.HEALTHY, Health.DEGRADED) for device in devices)
