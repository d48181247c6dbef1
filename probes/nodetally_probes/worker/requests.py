"""Running the daemon's requests side by side, and telling it that they are still alive."""

import time
from collections.abc import Callable
from functools import partial

from nodetally_probes.api import ProbeError, ProbeState, calls
from nodetally_probes.linux.shortage import is_shortage, require_spare_descriptors
from nodetally_probes.worker import protocol
from nodetally_probes.worker.devices import RenumberedError, Slots
from nodetally_probes.worker.threads import Threads

# A request that runs alone announces its calls at most this often, since each
# message wakes the daemon.
_ANNOUNCE_SECONDS = 0.02


class Requests:
    """The requests that are under way."""

    def __init__(self, devices: Slots, send: Callable[[protocol.Message], None]) -> None:
        self.devices = devices
        self._send = send
        self._threads = Threads()
        # When the daemon last heard of each request, by its slot.
        self._announced_at: dict[str | None, float] = {}
        self._is_closed = False

    def start(self, request: protocol.Request) -> None:
        """Begin a request. Raises OSError if there is no thread for it."""
        self._announced_at[request.slot] = time.monotonic()
        self._threads.start(partial(self._serve, request))

    def close(self) -> None:
        """Halt each request at its next call, because the library is about to be shut down."""
        self._is_closed = True

    def _serve(self, request: protocol.Request) -> None:
        calls.watch_this_thread(partial(self._before_call, request.slot))
        reply: protocol.Message
        try:
            reply = self.devices.answer(request)
        except RenumberedError:
            reply = protocol.Renumbered(request.slot)
        except (Exception, SystemExit) as error:  # The isolation boundary: this is others' code.
            reply = failure_of(error)
        del self._announced_at[request.slot]
        self._send(reply)

    def _before_call(self, slot: str | None) -> None:
        while self._is_closed:
            time.sleep(protocol.STOP_GRACE_SECONDS)
        # Among several requests, the order of their calls tells the daemon which to suspect.
        has_company, now = len(self._announced_at) > 1, time.monotonic()
        if has_company or now >= self._announced_at[slot] + _ANNOUNCE_SECONDS:
            self._announced_at[slot] = now
            self._send(protocol.Calling(slot))


def failure_of(error: BaseException) -> protocol.Failed:
    """The message for an error that ends the worker. A shortage is not the library's fault."""
    try:
        require_spare_descriptors()
    except OSError as shortage:
        error = shortage
    if isinstance(error, ProbeError):
        return protocol.Failed(error.state, str(error))
    state = ProbeState.NO_WORKER if is_shortage(error) else ProbeState.FAILED
    return protocol.Failed(state, f"{type(error).__name__}: {error}")
