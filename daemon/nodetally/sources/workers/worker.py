"""Requests to one worker, each with a deadline for every call that it makes into the driver."""

import asyncio
import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, BinaryIO

from pydantic import Field, TypeAdapter, ValidationError

from nodetally.sources.workers.duplicates import Duplicates
from nodetally.sources.workers.process import WorkerProcess
from nodetally_probes import launch
from nodetally_probes.api import Condition, DeviceEvent, Finding, Identity, ProbeError, ProbeState
from nodetally_probes.worker import protocol

# A silence is counted in ticks, not read from the clock. If the daemon itself is frozen or starved,
# that uses up one tick, and no device is suspected for it.
_TICKS_PER_DEADLINE, _LONGEST_TICK_SECONDS = 10, 0.25
_MESSAGES: TypeAdapter[protocol.Message] = TypeAdapter(
    Annotated[protocol.Message, Field(discriminator="kind")]
)

# The worker's reply; or what the request did instead of replying, `timed_out` or `crashed`; or None
# if the worker was lost through no fault of this request's.
Result = protocol.Reply | Condition | None


@dataclass
class _Request:
    """A request that the worker is still inside, whether or not anyone waits for its result."""

    result: asyncio.Future[Result]
    deadline: float
    on_identity: Callable[[Identity], None]
    asked_at: float
    called_at: float
    quiet_seconds: float = 0
    # A read that began after this request's last call has finished, so this request
    # blocks no other.
    is_overtaken: bool = False
    hung_at: float = math.inf
    # This request hangs or waits behind a hung request, and no other request gets through.
    is_blocked: bool = False

    def end(self, result: Result) -> None:
        if not self.result.done():
            self.result.set_result(result)


class Worker:
    """One worker, from its start until it is gone."""

    def __init__(
        self,
        vendor: str,
        lock: BinaryIO | None,
        deadline: float,
        on_event: Callable[["Worker", DeviceEvent], None],
        on_garbage: Callable[[], None],
        on_return: Callable[[], None],
    ) -> None:
        """`on_return` is called when a request that had hung ends after all. Raises OSError."""
        self._on_return = on_return
        self._deadline, self._on_event, self._on_garbage = deadline, on_event, on_garbage
        self._loop = asyncio.get_running_loop()
        self._requests: dict[str | None, _Request] = {}
        self._tick_seconds = min(deadline / _TICKS_PER_DEADLINE, _LONGEST_TICK_SECONDS)
        self._timer: asyncio.TimerHandle | None = None
        self._frozen_seconds = 0.0
        self._has_entered_library = False
        self._inquest: asyncio.Task[None] | None = None
        self.process = WorkerProcess(vendor, lock, self._take, self._on_hangup)
        self.lock_path = str(lock.name) if lock else None
        self.started_at = time.monotonic()
        self.polls = 0
        self.listens = False
        self.duplicates = Duplicates()
        # The worker's last listing. Its slot names have a meaning only within that listing.
        self.slots: tuple[str, ...] = ()
        # Why the worker is of no more use; None if it works, or if one device is to blame.
        self.failure: ProbeError | None = None

    @property
    def is_blocked(self) -> bool:
        """Whether a hung call may be holding the library's lock. That ends when it returns."""
        return any(request.is_blocked for request in self._requests.values())

    @property
    def is_usable(self) -> bool:
        """Whether the worker can take a request."""
        return self.process.takes_requests and not self.failure and not self.is_blocked

    @property
    def overtaken(self) -> set[str | None]:
        """The slots that are slow by themselves, and not because they wait for a lock."""
        return {slot for slot, request in self._requests.items() if request.is_overtaken}

    @property
    def hung(self) -> dict[str | None, float]:
        """The slots in which the worker is stuck, each with the time when its deadline passed."""
        found = {s: r.hung_at for s, r in self._requests.items() if r.hung_at < math.inf}
        return found if found and self.process.child.status is None else {}

    async def ask(
        self,
        request: protocol.Open | protocol.Request,
        deadline: float | None = None,
        on_identity: Callable[[Identity], None] = lambda identity: None,
    ) -> Result:
        """Send a request and await the result. `on_identity` is called once the slot is named."""
        if not self.is_usable or request.slot in self._requests:
            return None
        result, now = self._loop.create_future(), time.monotonic()
        deadline = deadline or self._deadline
        self._requests[request.slot] = _Request(result, deadline, on_identity, now, now)
        self.process.send(request)
        self._timer = self._timer or self._loop.call_later(self._tick_seconds, self._tick)
        outcome: Result = await result
        return outcome

    def give_up(self, failure: ProbeError | None) -> None:
        """End every wait for this worker."""
        self.failure = self.failure or failure
        for request in self._requests.values():
            request.end(None)

    def _waiting(self) -> list[_Request]:
        """The requests that still owe a result. The one whose call is oldest comes first."""
        waiting = (request for request in self._requests.values() if not request.result.done())
        return sorted(waiting, key=lambda request: request.called_at)

    def _tick(self) -> None:
        # If the daemon itself stalled, the answer is already waiting in the pipe.
        self.process.read()
        self._timer = None
        if not (waiting := self._waiting()) or not self.process.is_connected:
            return
        self._timer = self._loop.call_later(self._tick_seconds, self._tick)
        if self.process.child.is_stopped:
            self._frozen_seconds += self._tick_seconds
            if self._frozen_seconds >= self._deadline:
                self._lose("a signal has stopped it")
            return
        self._frozen_seconds = 0
        for request in waiting:
            # The tick in which a call began is not counted, so the deadline is never cut short.
            if request.quiet_seconds >= request.deadline and not request.result.done():
                self._time_out(request)
            request.quiet_seconds += self._tick_seconds

    def _time_out(self, request: _Request) -> None:
        if not self._has_entered_library:
            self._lose("Python does not start")
            return
        if not request.is_overtaken:
            for other in self._waiting():
                other.is_blocked = True
        request.hung_at = time.monotonic()
        request.end(Condition(Finding.TIMED_OUT, f"waited {request.deadline:g}s"))
        if request.is_blocked:
            self.give_up(None)

    def _on_hangup(self) -> None:
        self._inquest = self._loop.create_task(self._find_cause_of_death())

    async def _find_cause_of_death(self) -> None:
        await self.process.wait(self._deadline)
        cause, waiting = self.process.cause_of_death(), self._waiting()
        if not (self._has_entered_library and launch.is_crash(self.process.child.status)):
            self._lose(f"it has ended ({cause})")
        elif waiting and waiting[-1] is not self._requests.get(None):
            # The device that was called last is the likeliest cause. A trial will confirm it.
            waiting[-1].end(Condition(Finding.CRASHED, cause))
            self.give_up(None)
        else:
            self.give_up(ProbeError(ProbeState.CRASHED, f"the worker has died ({cause})"))

    def _lose(self, cause: str) -> None:
        self.give_up(ProbeError(ProbeState.NO_WORKER, cause))

    def _take(self, line: bytes) -> None:
        try:
            message = _MESSAGES.validate_json(line)
        except ValidationError:
            # The line may have been a reply. If the worker stayed, its device would seem to hang.
            self._on_garbage()
            self._lose("its answers cannot be understood")
            return
        match message:
            case protocol.Announced(event):
                self._on_event(self, event)
            case protocol.Failed(state, text):
                self.give_up(ProbeError(state, text))
            case _ if request := self._requests.get(message.slot):
                self._advance(request, message)

    def _advance(
        self, request: _Request, message: protocol.Reply | protocol.Calling | protocol.Identified
    ) -> None:
        match message:
            case protocol.Calling():
                request.called_at, request.quiet_seconds = time.monotonic(), 0
                request.is_overtaken, self._has_entered_library = False, True
                return
            case protocol.Identified(_, identity):
                self.duplicates.listens_to(identity)
                if not request.result.done():
                    request.on_identity(identity)
                return
            case protocol.Opened(listens):
                self.listens = listens
            case protocol.Listed(listing):
                self.slots = listing.slots
            case protocol.Answered(failed=False) if not message.is_asleep:
                for other in self._requests.values():
                    other.is_overtaken |= other.called_at < request.asked_at
        del self._requests[message.slot]
        if request.hung_at < math.inf:
            self._on_return()
        request.end(message)
