"""Leaving marks in the state folder, and checking that the daemon has seen them."""

import contextlib
import getpass
import os
import secrets
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property, partial

from nodetally.api import CannotTellError, Device, Node, RefusedError
from nodetally.client.transport import NobodyThereError
from nodetally.facts.marks import Mark, Marks
from nodetally.operations.reader import NodeReader
from nodetally.outputs import selection
from nodetally.settings import Loaded
from nodetally.state import claim, marks
from nodetally.state.files import NewerFormatError
from nodetally.text import printable

_RELEASE_SECONDS = 6
_COMPARISONS = 20


class MarkWriter:
    """Writes marks, and sees to it that a running daemon has taken them up."""

    def __init__(self, loaded: Loaded, url: str | None) -> None:
        self._reader = NodeReader(loaded, url)
        self.folder = self._reader.settings.state_folder
        self.node: Node | None = None
        self._trouble: CannotTellError | None = None
        # Always ask: a daemon that reads another folder must not be left believing otherwise.
        try:
            self.node = self._reader.ask_when_started()
        except CannotTellError as error:
            if url or claim.is_running(self.folder) or not isinstance(error, NobodyThereError):
                self._trouble = error

    @cached_property
    def known(self) -> Node:
        """The daemon's node, or else a look of our own."""
        return self.node or self._reader.look()

    def look(self) -> Node | None:
        """A new look of our own, if one can be had."""
        with contextlib.suppress(CannotTellError):
            return self._reader.look(self._reader.settings.deadline)
        return None

    def find(self, target: str | None) -> Device | None:
        """The device that an operator names; None for the node."""
        if target is None:
            return None
        node = self.known
        if target in ("node", node.resources.node):
            return None
        return selection.find(node, target)

    def put(self, mark: Mark) -> Node | None:
        """Leave a mark. Returns the daemon's node with the mark in force, if a daemon runs."""
        replaced = self._change(partial(marks.write, self.folder, replace(mark, by=operator())))
        if self.node is None:
            return None
        if mark.token in (node := self._reader.ask()).marks:
            return node
        if mark.token not in marks.read(self.folder).files:
            # Another command has replaced or removed the mark since, which is its right.
            return self._compare()[0]
        if replaced:
            self._change(partial(marks.write, self.folder, replaced))
        else:
            self._change(partial(marks.remove, self.folder, [mark]))
        raise self._other_folder()

    def read(self, action: str) -> list[Mark]:
        """The marks of one kind, once it is clear that the daemon's marks are this folder's."""
        return (self._compare()[1] if self.node else marks.read(self.folder)).of(action)

    def remove(self, chosen: Sequence[Mark]) -> Node | None:
        """Take marks away. Returns the daemon's node without them, if a daemon runs."""
        self._change(partial(marks.remove, self.folder, chosen, operator()))
        return self._reader.ask() if self.node else None

    def _compare(self) -> tuple[Node, Marks]:
        """The daemon's node and the folder's marks, unless the daemon reads another folder."""
        # Other commands may be at work. A mark that comes and goes in between costs another try.
        for _ in range(_COMPARISONS):
            before = marks.read(self.folder).files.keys()
            node, found = self._reader.ask(), marks.read(self.folder)
            if before & found.files.keys() <= set(node.marks) <= before | found.files.keys():
                return node, found
        raise self._other_folder()

    def wait_for(self, condition: Callable[[Node], bool]) -> Node:
        """The daemon's node once it meets a condition, or when it has had time enough."""
        give_up = time.monotonic() + _RELEASE_SECONDS
        while not condition(node := self._reader.ask()) and time.monotonic() < give_up:
            time.sleep(0.05)
        return node

    def _other_folder(self) -> CannotTellError:
        """The error for a daemon that does not see our marks."""
        demo = self.node and self.node.resources.simulated and not self._reader.settings.demo
        step = "add --demo" if demo else "give its --state-dir, as a user who may write there"
        where = f"the {'demo' if demo else 'daemon'} at {self._reader.url}"
        return CannotTellError(f"{where} does not read {self.folder}; {step}")

    def confirmed(self, done: str) -> str:
        """What to tell the operator of an act. Raises CannotTellError if the daemon is silent."""
        if self._trouble:
            raise CannotTellError(f"{self.folder} was changed, but {self._trouble}")
        simulated = " (simulated)" if self._reader.settings.demo else ""
        return f"{done}{simulated}" + ("" if self.node else " (no daemon is running)")

    def _change(self, action: Callable[[], Mark | None]) -> Mark | None:
        try:
            return action()
        except NewerFormatError as error:
            raise RefusedError(f"a later release's mark is in {self.folder}: {error}") from None
        except OSError as error:
            raise RefusedError(f"{self.folder} cannot be written: {error.strerror}") from None


def new_token() -> str:
    """The token for a new mark."""
    return secrets.token_hex(8)


def operator() -> str:
    """Who runs the command. It is their own word, and no proof."""
    try:
        return printable(os.environ.get("SUDO_USER") or getpass.getuser())[:64]
    except (KeyError, OSError):
        return str(os.getuid())
