"""Bringing what is remembered up to date: reboots, clones and `clear` marks."""

from collections.abc import Collection
from dataclasses import replace
from functools import partial

from nodetally.facts.faults import EVENT, LATCH, NODE, Fault
from nodetally.facts.stored import Record, State
from nodetally.merge.events import EventCounter
from nodetally.merge.faults import Faults
from nodetally.merge.inputs import Inputs
from nodetally.merge.ports import PORTS
from nodetally.rules import By

_MOST_GONE = 100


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
        state = replace(state, ports=(), most_links_up={}, log_position=None)
    return replace(state, machine=machine), faults


def carry_out_clears(
    state: State,
    faults: Faults,
    counter: EventCounter,
    inputs: Inputs,
) -> tuple[State, set[str]]:
    """Act on each `clear` mark once. Also returns the cards to forget if they are absent."""
    marks, keys = inputs.marks.of("clear"), set()
    uuids = {card.uuid for card in state.cards} - {None}
    for mark in (mark for mark in marks if mark.token not in state.cleared):
        # A mark names its card by UUID where it can, since another card may have taken the address.
        name = mark.uuid if mark.uuid in uuids else mark.device
        if mark.before is not None:
            for key in filter(None, {mark.uuid, mark.device}):
                faults.end(By.CLEAR, key, partial(_was_announced_before, mark.before))
                counter.forget(key, before=mark.before)
            continue
        if name is None:
            faults.end(By.CLEAR)
            state = replace(state, ports=())
        elif mark.is_for_port:
            parts = {name, *(port.pci_address for port in state.ports if port.id == name)}
            faults.end(By.CLEAR, NODE, partial(_is_on_port, parts))
            state = replace(state, ports=tuple(port for port in state.ports if port.id != name))
        for card in (card for card in state.cards if name is None or name in (card.id, card.uuid)):
            keys.add(card.uuid or card.id)
            # What the kernel log has told of is kept by address until the card has answered.
            for key in {card.uuid or card.id, card.id}:
                faults.end(By.CLEAR, key)
                counter.forget(key)
        if mark.forgets:
            episodes = {
                card: replace(own, began=()) if (mark.uuid or mark.device) in (None, card) else own
                for card, own in state.episodes.items()
            }
            state = replace(state, episodes=episodes)
    # A mark that is gone for one read and then returns must not act again.
    tokens = [mark.token for mark in marks]
    gone = [token for token in state.cleared if token not in tokens][-_MOST_GONE:]
    links = {key: most for key, most in state.most_links_up.items() if key not in keys}
    return replace(state, cleared=(*gone, *tokens), most_links_up=links), keys


def _was_announced_before(reset_at: float, fault: Fault) -> bool:
    """A reset ends no fault that has come since, and none that the card can be asked about."""
    return fault.source in (LATCH, EVENT) and fault.announced_at < reset_at


def _is_on_port(parts: Collection[str | None], fault: Fault) -> bool:
    """The kernel log names a port's adapter by its address."""
    return fault.source in (PORTS, LATCH) and fault.part in parts
