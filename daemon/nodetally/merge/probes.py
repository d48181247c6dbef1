"""A probe's state, as an operator should read it."""

from collections.abc import Sequence

from nodetally import rules
from nodetally.api import ProbeStatus
from nodetally.merge.cards import Card
from nodetally.merge.cordons import end_of
from nodetally.merge.inputs import Inputs
from nodetally_probes.api import Listing, ProbeState

# What a host without the vendor's cards answers, whatever is installed on it.
_ORDINARY_WITHOUT_CARDS = (
    ProbeState.OK,
    ProbeState.NO_HARDWARE,
    ProbeState.NO_LIBRARY,
    ProbeState.DRIVER_NOT_LOADED,
)


def code_of(state: ProbeState, inputs: Inputs) -> str | None:
    """The reason that a device carries while its probe is in this state."""
    is_let_go = state is ProbeState.PAUSED and not inputs.marks.is_paused_by_a_person
    return "let_go" if is_let_go else rules.STATE_CODES.get(state)


def probe_status(name: str, cards: Sequence[Card], inputs: Inputs) -> ProbeStatus:
    """Tell "no hardware" from "cannot ask", and fresh from stale."""
    report = inputs.reports[name]
    state, message = report.state, report.message
    has_hardware = any(card.presence.is_ours or card.answer for card in cards)
    if not has_hardware:
        surely_none = inputs.host.bus_is_complete and state is not ProbeState.STARTING
        if state in _ORDINARY_WITHOUT_CARDS or surely_none:
            state = ProbeState.NO_HARDWARE
            message = (
                "" if inputs.host.bus_readable or not message else f"{message}; no bus to check"
            )
    elif state is ProbeState.OK and inputs.now >= report.taken_at + inputs.settings.max_age:
        state = ProbeState.STALE
    elif state is ProbeState.PAUSED and (pauses := inputs.marks.of("pause")):
        end = end_of(max(pauses, key=lambda mark: mark.until or 0))
        message = f"until {end}" if inputs.marks.is_paused_by_a_person else "for a repair"
    rule = rules.RULES.get(code_of(state, inputs) or "")
    listing = (has_hardware and report.listing) or Listing(())
    return ProbeStatus(
        name=name,
        state=state,
        message=message,
        remedy=rule.remedy if rule else "",
        has_hardware=has_hardware,
        driver_version=listing.driver_version,
        runtime_version=listing.runtime_version,
        library=listing.library,
        last_success_timestamp=report.last_success_timestamp,
        poll_seconds=report.poll_seconds,
        polls=report.polls,
        worker_starts=report.worker_starts,
        workers=report.workers,
        discarded=report.discarded,
        notes=tuple(sorted({note for s in report.answers for note in s.report.notes})),
    )
