"""`repair`."""

import contextlib
import os
import signal
from collections.abc import Iterator
from functools import partial
from typing import Annotated

import typer

from nodetally.api import CannotTellError, Device, Node, RefusedError, Verdict
from nodetally.cli.invocation import Url, fail, seconds, with_settings
from nodetally.operations.reader import NodeReader
from nodetally.outputs import selection
from nodetally.outputs.check import Status
from nodetally.repair import session, users
from nodetally.repair.follow import Repairer
from nodetally.repair.plan import NoCureError, cards_of, family_of, plan_for, reasons_of
from nodetally.repair.procedure import Repair, steps
from nodetally.settings import Loaded
from nodetally.system import logs
from nodetally.text import listed, printable

_IN_SERVICE = "in service"


class _Stopped(BaseException):
    """A signal has come. Every step undoes itself as this passes."""


@with_settings
def repair(
    loaded: Loaded,
    target: Annotated[
        str | None,
        typer.Argument(metavar="[DEVICE]", help="A PCI address, UUID or serial; none for all."),
    ] = None,
    wait: Annotated[
        str | None,
        typer.Option(metavar="DURATION", help="For jobs to end: 1h, or with --follow 30d."),
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only print the plan.")] = False,
    follow: Annotated[
        bool, typer.Option("--follow", help="Keep running, and repair cards as they fail.")
    ] = False,
    url: Url = None,
) -> None:
    """Reset a card once its jobs have ended, test it, and offer it again. Needs root."""
    patience = seconds("--wait", wait or ("30d" if follow else "1h"), or_zero=True)
    reader = NodeReader(loaded, url, masks=False)
    if follow and (target or dry_run):
        raise RefusedError("--follow takes every card; to try it out, add --set enforce=false")
    if not dry_run and (reader.settings.demo or not reader.is_this_host):
        raise RefusedError("repair works on the real devices of the host that it runs on")
    if dry_run:
        _print_plans(loaded, reader.node(), target, patience)
    elif follow:
        logs.configure(loaded.settings)
        with _until_stopped():
            Repairer(loaded, url, patience).run()
    else:
        with _until_stopped():
            raise typer.Exit(_repair_now(loaded, url, reader, target, patience))
        fail(Status.CANNOT_TELL, "stopped; a card that was reset stays out until it is proven")


@contextlib.contextmanager
def _until_stopped() -> Iterator[None]:
    is_stopping = False

    def stop(*_: object) -> None:
        nonlocal is_stopping
        # A second signal must not cut short the wait for a reset that is under way.
        was_stopping, is_stopping = is_stopping, True
        if not was_stopping:
            raise _Stopped
        os.write(2, b"nodetally: stopping; a reset that is under way gets `grace` to finish\n")

    with contextlib.suppress(_Stopped), contextlib.ExitStack() as handlers:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            # A signal that is ignored, as under nohup, stays so.
            if signal.getsignal(number) is not signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, stop))
        yield


def _say(card: Device, line: str) -> None:
    print(printable(f"{card.id}: {line}"), flush=True)


def _chosen(node: Node, target: str | None) -> list[Device]:
    if target is None:
        return [
            card
            for card in cards_of(node)
            if not card.has_reason("excluded")
            if card.own_fault or any(reason.cure == "reset" for reason in reasons_of(card, node))
        ]
    device = selection.find(node, target)
    return [selection.find(node, device.parent) if device.partition and device.parent else device]


def _print_plans(loaded: Loaded, node: Node, target: str | None, wait: float) -> None:
    if not (cards := _chosen(node, target)):
        print("no card needs a reset")
    for card in cards:
        try:
            plan = plan_for(card, node, loaded.settings.repair)
            _say(card, f"it has {', '.join(plan.codes)}, so a repair would")
            for number, step in enumerate(steps(plan, wait), 1):
                print(printable(f"  {number}. {step}"))
            if jobs := users.jobs_in_the_way(plan, node, loaded.settings):
                _say(card, f"it would now wait for {listed(jobs)}")
        except (NoCureError, CannotTellError) as error:
            _say(card, str(error))


def _repair_now(
    loaded: Loaded, url: str | None, reader: NodeReader, target: str | None, wait: float
) -> Status:
    try:
        # Only the daemon hears a card's new faults, so without it nothing can be proven.
        node = reader.ask_when_started()
    except CannotTellError as error:
        raise CannotTellError(f"a repair needs the daemon: {error}") from None
    chosen, outcomes = _chosen(node, target), {}
    with session.opened(loaded, url) as held:
        for card in chosen:
            node = held.node()
            try:
                plan = plan_for(node.find(card.id) or card, node, loaded.settings.repair)
                name, message = Repair(held, plan, partial(_say, card)).run(wait)
            except NoCureError as error:
                name, message = "", str(error)
            except CannotTellError as error:
                name, message = "blocked", str(error)
            _say(card, f"nothing was changed: {message}" if name == "blocked" else message)
            outcomes[card.id] = name
            if name == "reboot_requested":
                break
        # After a reset that was refused, the daemon has yet to read the cards again.
        node = held.until(
            lambda node: not any(d.has_reason("let_go", "starting") for d in node.devices),
            loaded.settings.init_deadline,
        )
    cards = [node.find(card.id) or card for card in chosen]
    for card in cards:
        _say(card, _standing(card, node))
    if not chosen:
        print(printable(f"no card needs a reset: {node.why}"))
    judged = [d for card in cards for d in family_of(card, node)] if target else node.devices
    if "blocked" in outcomes.values() or (not chosen and node.verdict is Verdict.UNKNOWN):
        return Status.CANNOT_TELL
    is_faulty = any(d.verdict is Verdict.FAULTY and (target or d.in_capacity) for d in judged)
    # A card that has lost its partitions is not faulty, and is not back either.
    failed = (card for card in cards if outcomes.get(card.id) == "failed")
    is_out = any(_standing(card, node) != _IN_SERVICE for card in failed)
    return Status.NO if is_faulty or is_out else Status.FINE


def _standing(card: Device, node: Node) -> str:
    usable = family_of(card, node)[1:] or [card]
    worst = max(usable, key=lambda device: device.verdict.gravity)
    return _IN_SERVICE if worst.verdict is Verdict.FINE else f"{worst.verdict}: {worst.why}"
