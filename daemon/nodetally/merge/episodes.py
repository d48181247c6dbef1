"""Counting each card's faults across reboots and slots, to find those that keep failing.

An episode lasts from a card's withdrawal for a fault of its own until it is offered again.
"""

import math
from collections.abc import Collection, Mapping, Sequence

from nodetally import rules
from nodetally.api import Device, Health, LogState
from nodetally.flaps import Flaps
from nodetally.merge.cordons import in_force
from nodetally.merge.inputs import Inputs
from nodetally.rules import Effect
from nodetally.rules.faults import REPEAT_DAYS, REPEATS
from nodetally.verdicts import NOT_OWN_FAULTS

_WINDOW_SECONDS = REPEAT_DAYS * 86400
# A sound card shows these reasons while its driver starts, so they count only once
# the card has worked.
_AT_A_START = ("unavailable", "not_listed")


class EpisodeCounter:
    """Updates the stored episodes during one merge."""

    def __init__(self, stored: Mapping[str, Flaps], inputs: Inputs) -> None:
        self._inputs, self._epoch = inputs, inputs.epoch
        self._by_card = dict(stored)
        self._cordoned = {name for m in in_force(inputs) for name in (m.device, m.uuid or m.device)}

    def count(self, card: str, devices: Sequence[Device], has_worked: bool) -> int:
        """Update and count a card's recent episodes. `devices` are the card and its partitions."""
        own = self._by_card.get(card)
        if any(self._has_fault(device, has_worked) for device in devices):
            self._by_card[card] = own = (own or Flaps()).failing(self._epoch)
        elif own and own.is_open and is_working(devices) and self._is_offered(card, devices[0].id):
            self._by_card[card] = own.working(self._epoch)
        return self._recent(own) if own else 0

    def all(self, known: Collection[str]) -> dict[str, Flaps]:
        """The episodes to store. A known card keeps old ones, since the clock may be wrong."""
        return {
            card: own
            for card, own in self._by_card.items()
            if card in known or own.is_open or self._recent(own)
        }

    def expires_at(self) -> float:
        """The monotonic time at which a count falls."""
        times = (own.falls_at(self._epoch, _WINDOW_SECONDS) for own in self._by_card.values())
        return self._inputs.now + min(times, default=math.inf) - self._epoch

    def _recent(self, own: Flaps) -> int:
        return own.count(self._epoch, _WINDOW_SECONDS)

    def _has_fault(self, device: Device, has_worked: bool) -> bool:
        if not device.own_fault:
            return False
        ignored = NOT_OWN_FAULTS if has_worked else (*NOT_OWN_FAULTS, *_AT_A_START)
        # The gravest reason comes first, and a log line may have made it graver than its rule.
        first, *others = (reason.code for reason in device.reasons)
        policy = self._inputs.settings.policy
        grave = (code for code in others if rules.rule_for(code, policy).effect >= Effect.UNHEALTHY)
        return any(code not in ignored for code in (first, *grave))

    def _is_offered(self, card: str, id: str) -> bool:
        repeats = rules.rule_for("repeat_faults", self._inputs.settings.policy)
        if self._recent(self._by_card[card]) >= REPEATS and repeats.effect is Effect.UNHEALTHY:
            return False
        has_read_log = self._inputs.kernel_log.state is not LogState.STARTING
        return has_read_log and self._cordoned.isdisjoint((None, card, id))


def is_working(devices: Sequence[Device]) -> bool:
    """Whether a card and all of its partitions could take work."""
    return all(device.health in (Health.HEALTHY, Health.DEGRADED) for device in devices)
