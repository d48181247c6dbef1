"""One repair of one card, step by step."""

import contextlib
import re
import shlex
import shutil
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from nodetally.api import CannotTellError, Device, Node, ProbeState
from nodetally.facts.marks import Mark
from nodetally.facts.repairs import Attempt
from nodetally.operations.mark_writer import new_token, operator
from nodetally.operations.orders import holding
from nodetally.repair import guard, users
from nodetally.repair.plan import (
    NoCureError,
    Plan,
    family_of,
    name_of,
    plan_for,
    polls_of,
    reasons_of,
)
from nodetally.repair.proof import Proof
from nodetally.repair.session import Session, read_record
from nodetally.state import pauses
from nodetally.system.clock import Clock
from nodetally.text import listed
from nodetally.times import epoch_timestamp, spoken
from nodetally_probes.api.resets import Persistence
from nodetally_probes.vendors import quirks_of

# A repair's marks end with its process. Their time limits are for one that is frozen, so they are
# this much longer than its steps can take.
_SLACK_SECONDS = 600
_LET_GO_SECONDS = 10
# A node that has not been rebooted after this long is offered again.
_REBOOT_SECONDS = 3600


# Gives a reason to stop waiting, if there is one.
_Veto = Callable[[Node], str | None]


class Outcome(NamedTuple):
    """The `outcome` and the `message` of an `Attempt`."""

    name: str
    message: str


class Repair:
    """Carries a plan out, and says each step."""

    def __init__(self, session: Session, plan: Plan, say: Callable[[str], None]) -> None:
        self._session, self._settings, self._plan, self._say = session, session.settings, plan, say
        self._tool = quirks_of(plan.card.probe).reset_tool
        card = plan.card
        self._attempt = Attempt(
            "", card.id, card.uuid, card.serial, plan.codes, operator(), plan.is_reboot
        )
        # A process that had a card open before the wait is no late job. The reset itself tells
        # whether such processes block it, since a site's own command may stop them first.
        self._first_holders: list[str] = []

    def run(self, wait: float, veto: _Veto = lambda node: None) -> Outcome:
        """Raises NoCureError or CannotTellError if it has ended before anything was tried."""
        plan, limits, node = self._plan, self._settings.repair, self._session.node()
        # Nothing is cordoned for a repair that could never begin.
        if not shutil.which(plan.command[0]):
            raise CannotTellError(f"there is no {plan.command[0]} to run")
        users.jobs_in_the_way(plan, node, self._settings)
        self._first_holders = users.holders(plan, node, self._settings)
        until = time.time() + wait + limits.reset_timeout + limits.test_timeout + _SLACK_SECONDS
        why = f"repairing {plan.card.id} ({', '.join(plan.codes)})"
        on_node = Mark("cordon", new_token(), reason=why, until=until)
        on_card = replace(on_node, token=new_token(), device=plan.card.id, uuid=plan.card.uuid)
        with contextlib.ExitStack() as card_hold:
            held = [card_hold.enter_context(self._session.holding(on_card))]
            node_hold = card_hold.enter_context(contextlib.ExitStack())
            if plan.takes_node:
                held.append(node_hold.enter_context(self._session.holding(on_node)))
            self._say(f"it has {', '.join(plan.codes)}; holding {_held(plan)}")
            node = self._once_idle(held, wait, veto)
            self._attempt = replace(self._attempt, time=epoch_timestamp(time.time()))
            outcome = Outcome("interrupted", "The repair was stopped")
            try:
                outcome = self._reboot() if plan.is_reboot else self._reset(node, node_hold.close)
            except CannotTellError as error:
                outcome = Outcome("interrupted", f"the repair could not go on: {error}")
            finally:
                ended = replace(self._attempt, outcome=outcome.name, message=outcome.message)
                self._session.note(replace(ended, ended=epoch_timestamp(time.time())))
        return outcome

    def _once_idle(self, held: list[Mark], wait: float, veto: _Veto) -> Node:
        """Wait, for as long as the plan stays the right one and nobody has lifted the hold."""
        plan, settings, said = self._plan, self._settings, None
        # A job may have started just before the hold, so only later readings count.
        first = polls_of(self._session.node(), plan.card)
        self._session.until(
            lambda node: not 0 <= polls_of(node, plan.card) - first < 2, settings.max_age
        )
        for node in self._session.views(wait):
            if any(probe.state is ProbeState.STARTING for probe in node.probes):
                continue
            if not {mark.token for mark in held} <= set(node.marks):
                raise CannotTellError("someone has lifted the repair's cordon")
            if objection := veto(node):
                raise CannotTellError(objection)
            if (card := node.find(plan.card.uuid or plan.card.id)) is None:
                raise NoCureError("it has gone")
            now = plan_for(card, node, settings.repair)
            if (now.command, now.takes_node) != (plan.command, plan.takes_node):
                raise CannotTellError("its fault has changed, and now needs another repair")
            if not (jobs := listed(users.jobs_in_the_way(plan, node, settings))):
                return node
            if jobs != said:
                self._say(f"waiting for {(said := jobs)}")
        raise CannotTellError(f"{_held(plan)} is not idle after {spoken(wait)} ({said})")

    def _reboot(self) -> Outcome:
        self._say(f"rebooting with {self._plan.command[0]}")
        # The command may never return, so the attempt is stored first.
        self._session.note(self._attempt)
        job = guard.Command(
            self._plan.command, self._settings.repair.reset_timeout, self._settings.grace
        )
        if (result := guard.run_guarded(job, self._session.lock)).status != 0:
            return Outcome("failed", f"the reboot command has failed: {result.told}")
        why, until = f"rebooting for {self._plan.card.id}", time.time() + _REBOOT_SECONDS
        self._session.put(Mark("cordon", new_token(), reason=why, until=until, ends_with="boot"))
        return Outcome("reboot_requested", "the node stays cordoned until it has been rebooted")

    def _reset(self, node: Node, release_node: Callable[[], None]) -> Outcome:
        session, card = self._session, self._plan.card
        earlier = self._marks() if card.has_reason("repair_failed") else []
        unproven = Mark("selftest", new_token(), card.id, card.uuid, card=card.uuid)
        with self._let_go() as obstacle:
            if obstacle or (jobs := self._late_jobs(node)):
                return Outcome("blocked", obstacle or f"a job has just started ({jobs})")
            if not earlier:
                session.put(unproven)
            reset_at, result = time.monotonic(), self._run_reset(node)
            if result.status == 0:
                session.put(
                    Mark("clear", new_token(), card.id, card.uuid, "after a reset", before=reset_at)
                )
            elif refusal := self._refusal(result, node):
                session.remove(unproven)
                return refusal
        release_node()
        proof = Proof(session, self._plan, [r.code for r in reasons_of(card, node)], self._say)
        failure = f"the reset has failed: {result.told}" if result.status != 0 else None
        if failure is None:
            self._say("reading it again")
            failure = proof.readings()
        past = [mark.reason for mark in earlier]
        failed_test = None if failure else proof.self_test(past) or proof.site_test()
        if failure := failure or failed_test or proof.readings(is_tested=True):
            # Only a later test takes the place of a test that has failed.
            if failed_test or not any(mark.outlasts_boot for mark in earlier):
                why, lasts = f"after {', '.join(self._plan.codes)}, {failure}", bool(failed_test)
                session.put(replace(unproven, token=new_token(), reason=why, outlasts_boot=lasts))
            return Outcome("failed", failure)
        session.remove(*self._marks())
        return self._compared(node, session.node())

    def _marks(self) -> list[Mark]:
        card = self._plan.card
        marks = self._session.unproven()
        return [m for m in marks if m.device == card.id or (m.uuid and m.uuid == card.uuid)]

    @contextlib.contextmanager
    def _let_go(self) -> Iterator[str | None]:
        """Pause the daemon, whose workers keep every card open. Gives the obstacle, if any."""
        self._say("letting go of the driver")
        seconds = self._settings.repair.reset_timeout + _SLACK_SECONDS
        with self._session.holding(pauses.begin(new_token(), seconds, Clock())):
            stuck = holding(self._session.until(lambda node: not holding(node), _LET_GO_SECONDS))
            yield f"a worker is stuck in the {stuck[0]} driver; reboot the node" if stuck else None

    def _late_jobs(self, node: Node) -> str:
        """A job may have started since the last poll. Only /proc can show that now."""
        holders = users.holders(self._plan, node, self._settings)
        return listed([holder for holder in holders if holder not in self._first_holders])

    def _run_reset(self, node: Node) -> guard.Result:
        plan, session, mode = self._plan, self._session, self._tool.persistence
        job = guard.Command(plan.command, self._settings.repair.reset_timeout, self._settings.grace)
        owed = read_record(self._settings).persistence_due
        cards = (node.find(card.id) or card for card in plan.resets)
        if mode and (persistent := [card for card in cards if _is_persistent(card, mode)]):
            self._say("turning persistence mode off for the reset")
            session.owe_persistence([*owed, *(card.id for card in persistent)])
            job = job._replace(
                before=[(*mode.turn_off, name_of(card)) for card in persistent],
                after=[(*mode.turn_on, name_of(card)) for card in persistent],
            )
        self._session.note(self._attempt)
        self._say(f"resetting it with {plan.command[0]}")
        if (result := guard.run_guarded(job, session.lock)).is_undone:
            session.owe_persistence(owed)
        elif failed := session.restore_persistence():
            self._say(f"persistence mode of {listed(failed)} cannot be turned on again")
        return result

    def _refusal(self, result: guard.Result, node: Node) -> Outcome | None:
        """The outcome of a reset that has not begun, so that the card is as it was."""
        if not result.was_started:
            return Outcome("blocked", result.told)
        if self._tool.blocked and re.search(self._tool.blocked, result.output):
            who = listed(users.blockers(self._plan, node, self._settings)) or "an unseen program"
            return Outcome("blocked", f"the reset is blocked by {who}; stop that, and repair again")
        if result.status in self._tool.refusals and not self._settings.repair.reset:
            return Outcome("failed", f"the reset was refused: {result.told}")
        return None

    def _compared(self, before: Node, after: Node) -> Outcome:
        """The outcome for a card that has passed, with what the reset has changed or left."""
        was, now = (node.find(self._plan.card.id) or self._plan.card for node in (before, after))
        old, new = (card.readings.get("power_limit_watts") for card in (was, now))
        if old and new and old != new:
            self._say(f"its power limit was {old:.0f} W, and is now {new:.0f} W")
        if (lost := len(family_of(was, before)) - len(family_of(now, after))) > 0:
            return Outcome(
                "failed", f"the reset has removed {lost} partition(s); create them again"
            )
        codes = {reason.code for reason in reasons_of(now, after)} - {"repair_failed"}
        if left := [code for code in self._plan.codes if code in codes]:
            return Outcome("failed", f"it works as before, but still has {', '.join(left)}")
        return Outcome("repaired", "it was reset, and has passed")


def _is_persistent(card: Device, mode: Persistence) -> bool:
    if (reading := card.readings.get("persistence_mode")) is not None:
        return bool(reading)
    return guard.run(guard.Command((*mode.query, name_of(card)))).output.strip() == "Enabled"


def _held(plan: Plan) -> str:
    return "the node" if plan.takes_node else "the card"


def steps(plan: Plan, wait: float) -> list[str]:
    """What `Repair.run` would do."""
    first = f"cordon {_held(plan)}, and wait up to {spoken(wait)} until nothing runs on it"
    if plan.is_reboot:
        return [first, f"reboot the node: {shlex.join(plan.command)}"]
    mode = (
        ", with persistence mode off" if quirks_of(plan.card.probe).reset_tool.persistence else ""
    )
    return [
        first,
        "have the daemon let go of the driver",
        f"reset it{mode}: {shlex.join(plan.command)}",
        "read it again, and run the self-test",
        *([f"run the site's test: {shlex.join(plan.test)}"] if plan.test else []),
        "offer it again if all is well",
    ]
