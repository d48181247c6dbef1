"""Bringing what is remembered up to date: reboots, clones and `clear` marks."""

from dataclasses import replace

from nodetally.facts.stored import Record, State
from nodetally.merge.events import EventCounter
from nodetally.merge.faults import Faults
from nodetally.merge.inputs import CardState, Inputs
from nodetally.rules import By


def still_valid(state: State, inputs: Inputs) -> tuple[State, Faults]:
    """Drop all that is about another machine, and what a reboot has ended."""
    machine, before = inputs.host.machine, state.machine
    if before is None or not machine.is_same(before):
        # A card's episodes go by its UUID, so they cannot be taken for another's.
        uuids = {card.uuid for card in state.cards}
        episodes = {card: own for card, own in state.episodes.items() if card in uuids}
        state = State(cleared=state.cleared, episodes=episodes, record=Record())
    faults = Faults(state.faults, inputs.settings)
    if before and before.boot_id and machine.boot_id and before.boot_id != machine.boot_id:
        faults.end(By.REBOOT)
        state = replace(state, ports=(), log_position=None)
    return replace(state, machine=machine), faults


def carry_out_clears(
    state: State,
    faults: Faults,
    counter: EventCounter,
    card_states: dict[str, CardState],
    inputs: Inputs,
) -> tuple[State, set[str]]:
    """Act on each `clear` mark once. Also returns the cards to forget if they are absent."""
    marks, keys = inputs.marks.of("clear"), set()
    uuids = {card.uuid for card in state.cards} - {None}
    for mark in (mark for mark in marks if mark.token not in state.cleared):
        # A mark names its card by UUID where it can, since another card may have taken the address.
        name = mark.uuid if mark.uuid in uuids else mark.device
        if name is None:
            faults.end(By.CLEAR)
            state = replace(state, ports=())
        for card in (card for card in state.cards if name is None or name in (card.id, card.uuid)):
            keys.add(card.uuid or card.id)
            # What the kernel log has told of is kept by address until the card has answered.
            for key in {card.uuid or card.id, card.id}:
                faults.end(By.CLEAR, key)
                counter.forget(key)
                if key in card_states:
                    card_states[key] = replace(card_states[key], most_links_up=0)
        if mark.forgets:
            episodes = {
                card: replace(own, began=()) if (mark.uuid or mark.device) in (None, card) else own
                for card, own in state.episodes.items()
            }
            state = replace(state, episodes=episodes)
    return replace(state, cleared=tuple(mark.token for mark in marks)), keys
