"""Judging the kernel log's lines: which card each is about, and whether old lines still hold."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from nodetally import rules
from nodetally.facts.faults import EVENT, LATCH, NODE, Fault
from nodetally.facts.kernel_log import LogEntry
from nodetally.facts.stored import State
from nodetally.merge.events import EventCounter
from nodetally.merge.faults import Faults
from nodetally.merge.inputs import Inputs
from nodetally.rules import By, Effect
from nodetally_probes.api.log import Kind
from nodetally_probes.vendors import quirks_of


def apply_log(state: State, faults: Faults, counter: EventCounter, inputs: Inputs) -> State:
    """Count, latch and cure by the new entries. Returns the state with its place in the log."""
    # A state file from an earlier release has no `first_ran`. That release ran at least until the
    # last event in its history.
    first_ran = state.first_ran or inputs.history_ends or inputs.time
    position = state.log_position
    for entry in inputs.log_entries:
        signal = entry.signal
        # A known entry is one that an earlier daemon has acted on. Sequence numbers decide that,
        # because the clock may have been set since.
        is_known = entry.is_backlog and entry.sequence <= (state.log_position or -1)
        for key, names in _targets(entry, state, inputs):
            if signal.cures:
                counter.forget(key, signal.cures)
                faults.end(By.CURE, key, partial(_is_cured, entry, is_known))
            if signal.cures and not is_known:
                position = max(position or 0, entry.sequence)
            if not rules.default_rule(signal.code) or signal.of_node != (key == NODE):
                continue
            is_cleared = entry.is_backlog and _is_cleared(entry, names, inputs)
            latch = _latch(entry, key, first_ran)
            harmless = signal.kind is Kind.HARMLESS and signal.code not in inputs.settings.policy
            if signal.kind is not Kind.STATE:
                is_news = not entry.is_backlog or entry.time > (inputs.history_ends or "")
                counter.log(
                    latch, entry.repeats, harmless=harmless, stands=not is_cleared, is_news=is_news
                )
            if _lasts(entry, inputs) and not (harmless or is_known):
                if not is_cleared:
                    faults.announce(latch)
                position = max(position or 0, entry.sequence)
    # Without a boot id no position is kept: a reboot restarts the sequence numbers unnoticed.
    position = position if inputs.host.machine.boot_id else None
    return replace(state, first_ran=first_ran, log_position=position)


def _targets(entry: LogEntry, state: State, inputs: Inputs) -> Iterator[tuple[str, set[str]]]:
    """The key of each card that an entry is about, and the names by which a mark may know it."""
    host, wanted = inputs.host, entry.signal.address
    if wanted is None:
        yield NODE, set()
    if entry.signal.of_node:
        return
    known = {
        card.pci_address: card
        for card in state.cards
        if card.pci_address and card.boot_id == host.machine.boot_id
        if entry.vendor in (None, card.vendor)
    }
    bridges = dict.fromkeys(known, ()) | {
        function.address: function.bridges if entry.vendor is None else ()
        for vendor, functions in host.cards.items()
        if entry.vendor in (None, vendor)
        for function in functions
    }
    for address, above in bridges.items():
        if wanted in (None, address, *above) or (
            wanted == address[:-2] and address == min(a for a in bridges if a[:-2] == wanted)
        ):
            uuid = known[address].uuid if address in known else None
            yield uuid or address, {address, uuid or address}


def _is_cured(entry: LogEntry, is_known: bool, fault: Fault) -> bool:
    """Whether a line cures a fault. Lines come in order, but a library's latch may be newer."""
    is_older = fault.detail or not entry.is_backlog or (fault.since or "") <= entry.time
    is_announced = fault.source == EVENT or (fault.source == LATCH and is_older and not is_known)
    is_its = entry.signal.part in ("", fault.part)
    return bool(is_announced) and is_its and fault.code.startswith(entry.signal.cures)


def _is_cleared(entry: LogEntry, names: set[str], inputs: Inputs) -> bool:
    """Whether an operator has cleared the card since the line. A future `clear` is ignored."""
    return any(
        (mark.device is None or mark.device in names or mark.uuid in names)
        and entry.time <= (inputs.marks.time_of(mark) or "") <= inputs.time
        and (mark.before is None or entry.at < mark.before)
        for mark in inputs.marks.of("clear")
    )


def _lasts(entry: LogEntry, inputs: Inputs) -> bool:
    effect = rules.rule_for(entry.signal.code, inputs.settings.policy).effect
    if entry.signal.kind in (Kind.STATE, Kind.FATAL):
        return effect is not Effect.IGNORE
    return effect is Effect.UNHEALTHY


def _latch(entry: LogEntry, key: str, first_ran: str) -> Fault:
    code, part = entry.signal.code, entry.signal.part
    latch = Fault(code, entry.line, part, key, LATCH, entry.time, announced_at=entry.at)
    if entry.signal.kind is Kind.FATAL:
        latch = replace(latch, effect="unhealthy")
    elif entry.signal.retried and entry.is_backlog:
        latch = replace(latch, effect="degraded")
    is_older = entry.is_backlog and entry.time <= first_ran
    return replace(latch, inherited=is_older and quirks_of(entry.vendor or "").reports_recovery)
