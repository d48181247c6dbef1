"""`show --watch`."""

import contextlib
import time

from rich.console import Group
from rich.live import Live

from nodetally.api import CannotTellError
from nodetally.cli import tables
from nodetally.operations.reader import NodeReader


def keep_showing(reader: NodeReader) -> None:
    """Redraw until interrupted. In a pipe, print one frame after another."""
    console = tables.console()
    # Asking the daemon is cheap; probing is not.
    pause = 1 if reader.asks_daemon else reader.settings.interval
    with (
        contextlib.suppress(KeyboardInterrupt),
        Live(console=console, screen=console.is_terminal, auto_refresh=False) as live,
    ):
        while True:
            if console.is_terminal:
                live.update(_frame(reader), refresh=True)
            else:
                console.print(_frame(reader))
            time.sleep(pause)


def _frame(reader: NodeReader) -> Group:
    clock = tables.text(f"{time.strftime('%H:%M:%S')}  Ctrl-C ends", "dim")
    try:
        node = reader.node()
    except CannotTellError as error:
        # Better nothing than old numbers that look live.
        return Group(clock, tables.text(f"NO DATA: {error}", "bold red"))
    return Group(clock, *(tables.text(w, "yellow") for w in node.warnings), tables.overview(node))
