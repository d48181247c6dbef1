"""What a card's answer proves about its latches, the faults that no query can read directly."""

from nodetally.facts.faults import LATCH, Fault, Findings
from nodetally.facts.vendors import Answer
from nodetally.merge.faults import Faults
from nodetally.rules import By, Effect
from nodetally.rules.reasons import Cause
from nodetally.rules.rule import WHEN_NOT_ASKED, WHEN_READ
from nodetally_probes.api import Finding

_REQUESTS = (Finding.RESET_REQUIRED, Finding.REBOOT_REQUIRED)
# No reset is this quick. So soon after a request for a reset was logged, a library that shows no
# such request is only lagging.
_LEAST_RESET_SECONDS = 10
_IF_CURED = "If the device has been reset or has worked since, run `nodetally clear ID`."


def asks_for_recovery(findings: Findings) -> bool | None:
    """Whether the driver asks for a reset or reboot. None if it cannot say (NVIDIA before 565)."""
    if any(fault.code in _REQUESTS for fault in findings.found):
        return True
    return None if (Finding.RESET_REQUIRED, "") in findings.unchecked else False


def weigh(faults: Faults, key: str, answer: Answer, findings: Findings) -> None:
    """End the latches that a new answer shows to be over. The card must be awake."""
    if not (latches := faults.of(key, LATCH)):
        return
    codes, up = {fault.code for fault in findings.found}, answer.report.readings.get("links_up")
    is_asked, some_are_down = (
        asks_for_recovery(findings),
        answer.report.idle_links or "link_down" in codes,
    )
    faults.witness(
        key, recovery_is_asked=bool(is_asked), links_down_to=up if some_are_down else None
    )
    if answer.failed:
        return
    # A card can be reset between two readings. Only the kernel log then shows that the driver had
    # asked for a reset.
    logged = next((latch for latch in latches if latch.code == Finding.RESET_REQUIRED), None)

    def is_older(fault: Fault) -> bool:
        return fault.source == LATCH and fault.announced_at < answer.read_at

    def was_asked(fault: Fault) -> bool:
        if logged is None or answer.read_at < (
            reset_at := logged.announced_at + _LEAST_RESET_SECONDS
        ):
            return fault.recovery_was_asked
        came_first = (fault.since or "") <= (logged.since or "") and fault.announced_at <= reset_at
        return fault.recovery_was_asked or came_first

    def has_links_back(fault: Fault) -> bool:
        return fault.links_down_to is not None and up is not None and up > fault.links_down_to

    faults.end(By.READ, key, is_older)
    if is_asked is False and Finding.RECOVERY_ADVISED not in codes:
        faults.end(By.RECOVERY, key, lambda fault: is_older(fault) and was_asked(fault))
        if "link_down" not in codes:
            faults.end(By.LINKS, key, lambda fault: is_older(fault) and has_links_back(fault))


def latch_cause(faults: Faults, latch: Fault, is_asked: bool | None) -> Cause:
    """A latch as a cause. `is_asked` is whether the driver last asked for a recovery."""
    cause, rule = faults.cause(latch), faults.rule_of(latch)
    if latch.effect == "degraded" or (latch.inherited and is_asked is False):
        remedy = f"The line is old, and the driver reports no trouble now. {_IF_CURED}"
        rule = rule._replace(effect=min(rule.effect, Effect.DEGRADED), remedy=remedy)
    elif latch.inherited and is_asked is None:
        old = "The line is old, and this driver cannot say whether the fault still stands."
        rule = rule._replace(remedy=f"{old} {_IF_CURED} If it has not: {rule.remedy}")
    elif rule.ends in (WHEN_READ, WHEN_NOT_ASKED):
        # The probe may never have seen the fault that was logged, and then cannot see it end.
        rule = rule._replace(remedy=f"{rule.remedy} If it stays, run `nodetally clear ID`.")
    return cause._replace(rule=rule)
