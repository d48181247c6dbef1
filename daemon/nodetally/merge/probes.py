"""A probe's state, as an operator should read it."""

from collections.abc import Sequence

from nodetally import rules
from nodetally.api import ProbeStatus
from nodetally.facts.vendors import FOR_A_REPAIR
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


def code_of(state: ProbeState, message: str) -> str | None:
    """The reason that a device carries while its probe has this state and message."""
    is_let_go = state is ProbeState.PAUSED and message == FOR_A_REPAIR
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
        # A person's pause holds every device. A repair's holds none, so that nothing is drained.
        if any(not m.ends_with and m.token not in inputs.marks.ended_pauses for m in pauses):
            message = f"until {end}"
        elif any(mark.ends_with for mark in pauses):
            message = FOR_A_REPAIR
        else:
            # The pause has just ended, and the probe is about to hear of that.
            message = message or f"until {end}"
    rule = rules.RULES.get(code_of(state, message) or "")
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
