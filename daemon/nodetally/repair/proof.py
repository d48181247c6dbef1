"""Proving that a card works after its reset. Each function gives what speaks against that."""

from collections.abc import Callable, Collection

from nodetally.api import Health, Node, Reason
from nodetally.operations import self_test
from nodetally.outputs import selection
from nodetally.repair.guard import Command, run_guarded
from nodetally.repair.plan import Plan, is_grave, polls_of, reasons_of
from nodetally.repair.session import Session
from nodetally.verdicts import NOT_OWN_FAULTS

# The driver's own word that a reset is still due.
_REQUESTS = ("recovery_advised", "remap_pending", "repair_pending")
# A card may show these for a while as it comes up, so they are waited out.
_PASSING = (
    *("recovering", "fabric_not_ready", "link_down", "unavailable", "not_listed", "missing"),
    *("timed_out", "crashed", "lost", "read_failed"),
)
_SELF_TEST_FAILED = "the self-test has failed"
# The tests that follow decide about these reasons.
_OF_TESTS = ("repair_failed", "self_test_failed")


class Proof:
    """`before` are the codes that the card had before its reset."""

    def __init__(
        self, session: Session, plan: Plan, before: Collection[str], say: Callable[[str], None]
    ) -> None:
        self._session, self._plan, self._before, self._say = session, plan, before, say

    def readings(self, *, is_tested: bool = False) -> str | None:
        """Have the daemon read the card anew, and judge it."""
        session, card = self._session, self._plan.card
        settings, polls = session.settings, polls_of(session.node(), card)
        patience = settings.init_deadline + (settings.recovery_polls + 2) * settings.interval

        def is_decided(node: Node) -> bool:
            # The second poll is sure to have begun after this call. A restart lowers the count.
            is_read = not 0 <= polls_of(node, card) - polls < 2
            now = node.find(card.id)
            if not (is_read and now and card.uuid in (now.uuid, None)):
                return is_read and now is not None
            reasons = reasons_of(now, node)
            return not any(r.effect == Health.UNKNOWN or r.code in _PASSING for r in reasons)

        node = session.until(is_decided, patience)
        if (now := node.find(card.id)) is None:
            return "the card has gone"
        if now.uuid != card.uuid and card.uuid:
            return f"the card at its address is {now.uuid}, and was {card.uuid}"
        excused = _OF_TESTS[:1] if is_tested else _OF_TESTS
        against = (r for r in reasons_of(now, node) if r.code not in excused and self._objects(r))
        return next((f"{reason.code}: {reason.message}" for reason in against), None)

    def self_test(self, earlier: Collection[str]) -> str | None:
        """`earlier` are the reasons for which earlier repairs of the card have failed.

        A self-test that cannot run is no objection, since many hosts have no CUDA for it. But a
        card that has failed one must pass one.
        """
        session, settings = self._session, self._session.settings
        node, step_seconds = session.node(), self_test.DEADLINES_PER_STEP * settings.deadline
        tester = self_test.Tester(session.node, node, settings.init_deadline, step_seconds)
        for device in selection.named(node, [self._plan.card.id]):
            result = tester.judge(device)
            if result.outcome in ("faulty", "aborted"):
                return f"{_SELF_TEST_FAILED}: {result.message}"
            if result.outcome == "passed":
                self._say(f"the self-test has passed: {result.message}")
                self_test.record(result, device, node, session.loaded, session.url)
            elif any(_SELF_TEST_FAILED in reason for reason in earlier):
                return f"{_SELF_TEST_FAILED} before, and cannot run now: {result.message}"
            else:
                self._say(f"the self-test could not run: {result.message}")
        return None

    def site_test(self) -> str | None:
        """The site has asked for this test, so one that cannot run is an objection."""
        if not self._plan.test:
            return None
        self._say(f"testing it with {self._plan.test[0]}")
        job = Command(self._plan.test, self._session.settings.repair.test_timeout)
        result = run_guarded(job, self._session.lock)
        return None if result.status == 0 else f"the site's test has not passed: {result.told}"

    def _objects(self, reason: Reason) -> bool:
        was_there = reason.code in self._before
        if is_grave(reason):
            # What is wrong with the host keeps the card out by itself, and ends by itself.
            return not (was_there and reason.code in NOT_OWN_FAULTS)
        # A card that took work with a mild fault may go on doing so with it.
        is_new_fault = not was_there and (reason.cure == "reset" or reason.code.startswith("xid_"))
        return reason.effect == Health.UNKNOWN or reason.code in _REQUESTS or is_new_fault
