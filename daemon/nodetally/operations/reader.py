"""Where a command gets the node from: the running daemon, or a look of its own."""

import os
import time
from dataclasses import replace
from urllib.parse import urlsplit

from nodetally.api import CannotTellError, Node, RefusedError
from nodetally.client import Client
from nodetally.client.client import StartingError
from nodetally.outputs.asking import ANSWER_SECONDS
from nodetally.settings import Loaded, Settings
from nodetally.state import claim
from nodetally.system.credentials import client_context, client_token
from nodetally_probes.vendors import masks_in

_SHAPE_THE_MAP = (
    "exclude",
    "limits",
    "reserved",
    "resources",
    "labels",
    "types",
    "expect",
    "policy",
)


class NodeReader:
    """Asks the daemon if one has used the state folder or `url` is given, and else probes."""

    def __init__(
        self, loaded: Loaded, url: str | None = None, local: bool = False, *, masks: bool = True
    ) -> None:
        """Without `masks`, this process's visibility variables hide no device."""
        ignored = () if masks else masks_in(os.environ)
        self._environ = {name: v for name, v in os.environ.items() if name not in ignored}
        if url is not None and local:
            raise RefusedError("--url and --local exclude each other")
        self.settings = _follow_demo(loaded.settings) if not local else loaded.settings
        folder = self.settings.state_folder
        # A real daemon that has gone should be missed. A demo that has ended should not.
        expected = claim.is_running(folder) if self.settings.demo else claim.was_used(folder)
        self.asks_daemon = url is not None or (expected and not local)
        self._own = url is None
        self._shaping_flags = [
            f"{'.'.join(keys)}, from {origin},"
            for keys, origin in loaded.origins.items()
            if keys[0] in _SHAPE_THE_MAP and origin.startswith("--")
        ]
        recorded = None if ("listen",) in loaded.origins else claim.last_url(folder)
        self.url = url or recorded or f"{self.settings.scheme}://{self.settings.listen.reachable()}"

    @property
    def is_this_host(self) -> bool:
        """Whether a look of our own would be about the same node as the daemon's answer."""
        return self._own or urlsplit(self.url).hostname in ("localhost", "127.0.0.1", "::1")

    def node(self, patience: float | None = None) -> Node:
        """The node as this command should see it. Raises CannotTellError.

        With `patience`, give up after that many seconds, and do not wait for a starting daemon.
        """
        if not self.asks_daemon:
            return self.look(patience)
        if self._shaping_flags:
            raise RefusedError(
                f"{self._shaping_flags[0]} cannot change the daemon's map; "
                "add --local, or change the daemon's settings"
            )
        node = self.ask(patience) if patience else self.ask_when_started()
        node = replace(node, enforce=node.enforce and self.settings.enforce)
        if not masks_in(self._environ):
            return node
        from nodetally.offers.totals import on_offer

        return on_offer(node, self._environ)

    def look(self, patience: float | None = None) -> Node:
        """Probe this host."""
        import asyncio

        from nodetally.engine.assembly import look_once

        async def look() -> Node | None:
            async with asyncio.timeout(patience):
                return await look_once(self.settings, self._environ)

        try:
            node = asyncio.run(look())
        except TimeoutError:
            raise CannotTellError(f"probing took more than {patience:.3g}s") from None
        if node is None:
            raise CannotTellError(f"reading sysfs below {self.settings.host_root} blocks")
        return node

    def ask_when_started(self) -> Node:
        """Ask the daemon, and wait out its first poll."""
        give_up = time.monotonic() + self.settings.deadline + 1
        while True:
            try:
                return self.ask()
            except StartingError:
                if time.monotonic() >= give_up:
                    raise
                time.sleep(0.05)

    def ask(self, timeout: float = ANSWER_SECONDS) -> Node:
        """Ask the daemon once."""
        with self.client(timeout) as client:
            return client.node()

    def client(self, timeout: float = ANSWER_SECONDS) -> Client:
        """A client of the daemon, with the token as it is now."""
        return self._client(client_token(self.settings.token_file), timeout)

    def is_alive(self, timeout: float) -> bool:
        """Whether the daemon's loop is turning."""
        with self._client(None, timeout) as client:
            return client.is_alive()

    def _client(self, token: str | None, timeout: float) -> Client:
        tls = client_context(self.url, self.settings, self._own)
        return Client(self.url, token, timeout=timeout, tls=tls)


def _follow_demo(settings: Settings) -> Settings:
    """If a demo is running, and no real daemon has ever used the folder, commands mean the demo."""
    demo = settings.model_copy(update={"demo": True})
    if not claim.was_used(settings.state_folder) and claim.is_running(demo.state_folder):
        return demo
    return settings
