"""Adding a kernel log that someone has saved to a recording, with the cards that it names."""

from collections.abc import Iterator
from dataclasses import replace

from nodetally import rules
from nodetally.facts.host import Machine
from nodetally.facts.stored import KnownCard, State
from nodetally.recordings import dmesg
from nodetally.recordings.recording import CAPTURE, LogLine, Poll, Recording
from nodetally.sources.kernel_log.source import log_readers
from nodetally.state.files import as_stored
from nodetally_probes.api import ProbeState
from nodetally_probes.api.log import Kind, Signal
from nodetally_probes.api.pci import parse_address
from nodetally_probes.vendors import all_vendors

BOOT_ID = "recorded"
# Added lines are numbered from here, above any line that a stored state says was already acted on.
_FIRST_SEQUENCE = 1 << 40
_MOST_QUOTED = 3


def with_log(recording: Recording, log: list[dmesg.Line]) -> Recording:
    """The recording with `log` in place of its own kernel log, dated before the recording."""
    lines = tuple(
        LogLine(recording.began, _FIRST_SEQUENCE + number, uptime, line.message)
        for number, (line, uptime) in enumerate(zip(log, _uptimes(recording, log), strict=True))
    )
    untold = [item for item in recording.untold if not item.startswith("the kernel log")]
    if (time := recording.time or dmesg.last_time(log)) is None:
        untold.append("the date: each time here is counted as if the log had ended just now")
    recording = replace(recording, kernel_log=lines, untold=tuple(untold), time=time)
    return recording if recording.kind == CAPTURE else _with_cards_of_log(recording, log)


def _uptimes(recording: Recording, log: list[dmesg.Line]) -> Iterator[float]:
    """Each line's time on the recording's clock.

    A capture's clock is the kernel's own, so its lines keep their order relative to a `clear`.
    """
    ends = dmesg.last_time(log)
    gap = max((recording.time - ends).total_seconds(), 0) if recording.time and ends else 0
    for line, age in zip(log, dmesg.ages(log), strict=True):
        is_same_clock = recording.kind == CAPTURE and line.uptime is not None
        yield line.uptime or 0 if is_same_clock else recording.began - gap - age


def _with_cards_of_log(recording: Recording, log: list[dmesg.Line]) -> Recording:
    """Add the cards that only the log names, as cards that a daemon would remember."""
    asked = {poll.vendor for poll in recording.polls if poll.state is ProbeState.OK}
    on_bus = {sighting.path.split("/")[-2] for sighting in recording.files}
    cards = {
        address: KnownCard(vendor, address, BOOT_ID, pci_address=address)
        for vendor, address, is_grave in cards_in(log)
        # If a snapshot lacks the card, only a grave line shows that the card is lost.
        if address not in on_bus and (is_grave or not asked)
    }
    unasked, untold = {card.vendor for card in cards.values()} - asked, []
    if not asked:
        unasked = unasked or {name for name in log_readers() if name}
        untold.append("whether any card works now, or which there are: a log names only some")
        stray = (m for _, m, signal in _signals(log) if _is_grave(signal) and not cards)
        untold += [f"which cards this is about: {line:.200}" for line in stray][:_MOST_QUOTED]
    # With no driver to ask, no line may be assumed to date from before a reset.
    first_ran = None if asked else "0"
    state = State(Machine({}, BOOT_ID, None, None), tuple(cards.values()), first_ran=first_ran)
    polls = (Poll(0, name, ProbeState.NOT_RECORDED) for name in sorted(unasked))
    tool = recording.kind.removesuffix(" and a kernel log") if asked else ""
    return replace(
        recording,
        kind=f"{tool} and a kernel log" if tool else "a kernel log",
        untold=(*untold, *recording.untold),
        polls=(*recording.polls, *polls),
        state={"state.json": as_stored(state)},
    )


def cards_in(log: list[dmesg.Line]) -> Iterator[tuple[str, str, bool]]:
    """For each line about one card: the vendor, the address, and whether the line is grave."""
    by_driver = {driver: v.name for v in all_vendors().values() for driver in v.drivers}
    for vendor, message, signal in _signals(log):
        # An Xid's line leaves out the function, and a PCIe error's begins with the card's driver.
        address = parse_address(f"{signal.address}") or parse_address(f"{signal.address}.0")
        if address and (owner := vendor or by_driver.get(message.partition(" ")[0])):
            yield owner, address, _is_grave(signal)


def _signals(log: list[dmesg.Line]) -> Iterator[tuple[str | None, str, Signal]]:
    readers = log_readers().items()
    for message in dict.fromkeys(line.message for line in log):
        yield from ((vendor, message, found) for vendor, read in readers for found in read(message))


def _is_grave(signal: Signal) -> bool:
    rule = rules.default_rule(signal.code)
    return signal.kind is Kind.FATAL or bool(rule and rule.effect is rules.Effect.UNHEALTHY)
