"""`repair --follow`: choosing which card to repair with no person, and when."""

import contextlib
import logging
import time
from collections.abc import Iterator
from typing import NoReturn

from nodetally.api import CannotTellError, Device, Node, Verdict
from nodetally.facts.repairs import REPAIR, Attempt
from nodetally.operations.reader import NodeReader
from nodetally.repair import session, users
from nodetally.repair.plan import NoCureError, Plan, cards_of, family_of, plan_for, reasons_of
from nodetally.repair.procedure import Repair
from nodetally.schedulers.intentions import Intentions
from nodetally.settings import Loaded
from nodetally.sources.workers.backoff import Backoff
from nodetally.text import listed
from nodetally.times import epoch_timestamp

TRIES_A_DAY = 2
# Each try pauses the daemon, so the next try is put off, for up to so many times `grace`.
_MOST_GRACES = 60
_log = logging.getLogger("nodetally")


class Repairer:
    """Repairs one card after another. `wait` is how long it waits for a node to become idle."""

    def __init__(self, loaded: Loaded, url: str | None, wait: float) -> None:
        self._loaded, self._url, self._wait, self._settings = loaded, url, wait, loaded.settings
        self._intentions = Intentions()
        # What was last logged of each card, or of the daemon under "".
        self._said: dict[str, str] = {}
        self._retries: dict[str, Backoff] = {}

    def run(self) -> NoReturn:
        """Until a signal's handler raises."""
        while True:
            try:
                self._look()
                self._tell("", "following the daemon")
            except CannotTellError as error:
                self._tell("", str(error))
            time.sleep(self._settings.interval)

    def _look(self) -> None:
        node = NodeReader(self._loaded, self._url, masks=False).ask()
        if session.read_record(self._settings).unfinished:
            # Opening a session finishes what a repair that was killed has left.
            with contextlib.suppress(CannotTellError), session.opened(self._loaded, self._url):
                return
        if plan := next(self._due(node), None):
            self._repair(plan)

    def _due(self, node: Node) -> Iterator[Plan]:
        cards, attempts = cards_of(node), session.read_record(self._settings).attempts
        faulty = [card for card in cards if any(d.own_fault for d in family_of(card, node))]
        # A dead card takes its neighbours' links down, so they are left alone until it is back.
        for card in faulty or [card for card in cards if _takes_work(card, node)]:
            if not any(reason.cure for reason in reasons_of(card, node)):
                self._said.pop(card.id, None)
                continue
            try:
                plan = plan_for(card, node, self._settings.repair)
                why_not = self._why_not(plan, node, attempts, is_faulty=bool(faulty))
            except (NoCureError, CannotTellError) as error:
                why_not = str(error)
            if why_not:
                self._tell(card.id, f"{card.id} is not repaired: {why_not}")
            elif not (node.enforce and self._settings.enforce):
                self._intentions.note(f"repair {card.id}", ", ".join(plan.codes))
            elif card.id not in self._retries or time.monotonic() >= self._retries[card.id].due_at:
                yield plan

    def _why_not(
        self, plan: Plan, node: Node, attempts: tuple[Attempt, ...], *, is_faulty: bool
    ) -> str | None:
        card = plan.card
        if taken := _taken_by_a_person(card, node):
            return taken
        if node.resources.cordoned:
            return "another repair has cordoned the node, or has asked for its reboot"
        if not is_faulty and card.has_reason("partitioned"):
            return "it works, and a reset may remove its partitions"
        # A try that has emptied the whole node counts even if it was blocked in the end.
        tried = [a for a in attempts if a.outcome != "blocked" or plan.takes_node]
        own = [a for a in tried if a.card == (card.uuid or card.id)]
        # One fault can call for a reboot on every card, so reboots count for all of them.
        counted = {*own, *(a for a in tried if plan.is_reboot and a.is_reboot)}
        a_day_ago = epoch_timestamp(time.time() - 86400)
        if sum(attempt.time > a_day_ago for attempt in counted) >= TRIES_A_DAY:
            return f"it has been tried twice in a day; `nodetally repair {card.id}` tries again"
        if not is_faulty and own and own[-1].outcome == "failed" and own[-1].codes == plan.codes:
            return "it works, and a reset has not helped it before"
        # A faulty card gets no new job, so it needs no hold while its last one ends.
        if is_faulty and plan.takes_node:
            return None
        jobs = users.jobs_in_the_way(plan, node, self._settings)
        return f"waiting for {listed(jobs)}" if jobs else None

    def _repair(self, plan: Plan) -> None:
        card, grace = plan.card, max(self._settings.grace, self._settings.interval)

        def say(step: str) -> None:
            _log.info("%s: %s", card.id, step)

        def veto(node: Node) -> str | None:
            return _taken_by_a_person(card, node) if node.enforce else "enforce is false"

        name = "blocked"
        try:
            with session.opened(self._loaded, self._url) as held:
                name, message = Repair(held, plan, say).run(self._wait_for(card), veto)
        except (NoCureError, CannotTellError) as error:
            message = str(error)
        level = logging.INFO if name == "repaired" else logging.WARNING
        _log.log(level, "%s: %s: %s", card.id, name.replace("_", " "), message)
        if name == "repaired":
            self._retries.pop(card.id, None)
        else:
            self._retries.setdefault(card.id, Backoff(grace, _MOST_GRACES)).failed(time.monotonic())

    def _wait_for(self, card: Device) -> float:
        """A card that still works is not held for a job that has just started on it."""
        return 0 if card.verdict is Verdict.FINE else self._wait

    def _tell(self, subject: str, line: str) -> None:
        if self._said.get(subject) != line:
            _log.info("%s", line)
        self._said[subject] = line


def _takes_work(card: Device, node: Node) -> bool:
    return any(device.verdict is Verdict.FINE for device in family_of(card, node))


def _taken_by_a_person(card: Device, node: Node) -> str | None:
    """Why a person may be at work on the card or on its node, if there is a sign of that."""
    ids = {None, *(device.id for device in family_of(card, node))}
    cordons = (cordon for cordon in node.cordons if cordon.owner != REPAIR)
    if card.has_reason("excluded") or any(cordon.device in ids for cordon in cordons):
        return "it is cordoned or excluded, so a person may be at work on it"
    return None
