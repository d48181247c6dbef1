"""A repair's hold on the node: the lock, its marks, its record, and its view of the daemon."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from nodetally.api import CannotTellError, Node, RefusedError
from nodetally.facts.marks import Mark
from nodetally.facts.repairs import REPAIR, Attempt, Repairs
from nodetally.operations.mark_writer import MarkWriter, operator
from nodetally.operations.reader import NodeReader
from nodetally.repair import guard
from nodetally.repair.plan import cards_of, name_of
from nodetally.settings import Loaded, Settings
from nodetally.sources.host.machine import identify
from nodetally.state import marks, repairs
from nodetally.state.files import CorruptError, NewerFormatError
from nodetally_probes.vendors import quirks_of

_LONGEST_STEP_SECONDS = 1


class Session:
    """There is one at a time on a node. Its cordons and its pause end with it, however it ends."""

    def __init__(self, loaded: Loaded, url: str | None, lock: int) -> None:
        self.loaded, self.url, self.lock = loaded, url, lock
        self.settings = loaded.settings
        self.boot_id = identify(self.settings.host_root).boot_id
        self._folder = self.settings.state_folder

    def node(self) -> Node:
        """The daemon's node. Raises CannotTellError."""
        return next(self.views(self.settings.init_deadline))

    def views(self, seconds: float) -> Iterator[Node]:
        """The node, again and again for so long. A restart of the daemon is waited out."""
        give_up, node = time.monotonic() + seconds, None
        while True:
            try:
                node = NodeReader(self.loaded, self.url, masks=False).ask()
            except CannotTellError:
                if time.monotonic() >= give_up:
                    raise
            else:
                yield node
            if time.monotonic() >= give_up:
                return
            time.sleep(min(self.settings.interval / 2, _LONGEST_STEP_SECONDS))

    def until(self, condition: Callable[[Node], bool], seconds: float) -> Node:
        """The first node that meets the condition, or the last when the time is up."""
        for node in self.views(seconds):
            if condition(node):
                break
        return node

    def put(self, mark: Mark) -> Mark:
        """Leave a mark, whether or not the daemon answers. Raises OSError."""
        mark = replace(mark, owner=REPAIR, by=operator(), boot_id=mark.boot_id or self.boot_id)
        marks.write(self._folder, mark)
        return mark

    @contextlib.contextmanager
    def holding(self, mark: Mark) -> Iterator[Mark]:
        """Keep a cordon or a pause in force. Raises CannotTellError if the daemon cannot see it."""
        mark = replace(mark, owner=REPAIR, ends_with="repair")
        try:
            MarkWriter(self.loaded, self.url).put(mark)
            yield mark
        finally:
            marks.remove(self._folder, [mark], operator())

    def unproven(self) -> list[Mark]:
        """The marks that keep cards out until a repair has proven them."""
        return [mark for mark in marks.read(self._folder).of("selftest") if mark.owner == REPAIR]

    def remove(self, *chosen: Mark) -> None:
        """Take marks away."""
        marks.remove(self._folder, chosen)

    def note(self, attempt: Attempt) -> None:
        """Store how far an attempt has come. The daemon makes its event and its metric of that."""
        repairs.write(self._folder, read_record(self.settings).with_attempt(attempt))

    def tidy(self) -> None:
        """Finish what a repair that was killed has left."""
        # Our lock has put its cordons back in force, so they go only once its card is marked.
        for mark in self.unproven():
            if not mark.reason:
                self.put(replace(mark, reason="the repair was interrupted"))
        found = marks.read(self._folder).found
        self.remove(*(mark for mark in found if mark.ends_with == "repair"))
        self.restore_persistence()
        if (record := read_record(self.settings)).unfinished:
            repairs.write(self._folder, record.with_no_repair_running())

    def owe_persistence(self, ids: Iterable[str]) -> None:
        """Store the cards whose persistence mode must be turned on, in case we are killed."""
        repairs.write(self._folder, replace(read_record(self.settings), persistence_due=(*ids,)))

    def restore_persistence(self) -> list[str]:
        """Turn on what is owed. Returns the ids of the cards for which that has failed."""
        if not (due := read_record(self.settings).persistence_due):
            return []
        failed = []
        # The daemon's user can write the record, so the record only chooses among the node's cards.
        for card in (card for card in cards_of(self.node()) if card.id in due):
            mode = quirks_of(card.probe).reset_tool.persistence
            if mode and guard.run(guard.Command((*mode.turn_on, name_of(card)))).status != 0:
                failed.append(card.id)
        self.owe_persistence(failed)
        return failed


@contextlib.contextmanager
def opened(loaded: Loaded, url: str | None) -> Iterator[Session]:
    """Raises CannotTellError while another repair runs, or if the state folder cannot be used."""
    folder = loaded.settings.state_folder
    try:
        with repairs.locked(folder) as lock:
            if lock is None:
                raise CannotTellError("another repair is running on this node")
            (session := Session(loaded, url, lock)).tidy()
            yield session
    except PermissionError:
        raise CannotTellError(f"{folder} cannot be written; a repair needs root") from None
    except (OSError, RefusedError, NewerFormatError) as error:
        raise CannotTellError(f"the repair cannot go on: {error}") from None


def read_record(settings: Settings) -> Repairs:
    """Raises CannotTellError. Without the record, a card could be reset over and over."""
    try:
        return repairs.read(settings.state_folder)
    except (OSError, CorruptError, NewerFormatError) as error:
        file = settings.state_folder / repairs.FILE
        raise CannotTellError(f"{file} cannot be read, so move it away: {error}") from None
