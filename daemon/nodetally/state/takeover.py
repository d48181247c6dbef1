"""Combining our records with what the folder's last owner stored after we had loaded them.

`base` is what we loaded. Whatever is in `base` and not in `ours` was dropped on purpose.
"""

from collections import Counter
from dataclasses import replace

from nodetally.api import Event
from nodetally.facts.stored import History, State
from nodetally.state.history import extended


def combine_states(base: State, theirs: State, ours: State) -> State:
    """Our state, plus the faults and the cards that only the last owner came to know."""
    here, there = ours.machine, theirs.machine
    if not (here and there and here.is_same(there) and here.boot_id == there.boot_id):
        return ours
    seen = {(fault.subject, fault.key) for fault in ours.faults}
    faults = (f for f in theirs.faults if f not in base.faults and (f.subject, f.key) not in seen)
    known = {name for card in (*base.cards, *ours.cards) for name in (card.id, card.uuid) if name}
    cards = (card for card in theirs.cards if known.isdisjoint((card.id, card.uuid)))
    # For each card, the longer list of episodes wins.
    episodes = [*theirs.episodes.items(), *ours.episodes.items()]
    return replace(
        ours,
        faults=(*ours.faults, *faults),
        cards=(*ours.cards, *cards),
        episodes=dict(sorted(episodes, key=lambda entry: len(entry[1].began))),
    )


def combine_histories(base: History, theirs: History, ours: History) -> History:
    """Both histories in order of time. A change that both daemons saw is kept once."""
    old = set(base.events)
    added = [event for event in theirs.events if event not in old]
    told = Counter(map(_change, added))
    for event in ours.events:
        if event not in old:
            told[_change(event)] -= 1
            if told[_change(event)] < 0:
                added.append(event)
    added.sort(key=lambda event: event.time)
    return extended(base, added)


def _change(event: Event) -> object:
    # A message may hold the time at which its daemon saw a fault.
    return event.kind, event.subject, event.state, event.codes or event.message
