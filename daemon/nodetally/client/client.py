"""The routes as methods."""

import ssl
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, Self, TypeVar

from pydantic import ValidationError

from nodetally.api import (
    CannotTellError,
    Device,
    Event,
    Fit,
    Health,
    Node,
    RefusedError,
    ResourceMap,
    wire,
)
from nodetally.api.node import with_partition
from nodetally.api.responses import STARTING, Devices, Events, Problem
from nodetally.client.transport import NoAnswerError, Reply, Transport
from nodetally.verdicts import NOT_OWN_FAULTS, judged

_T = TypeVar("_T")
_WAIT_SECONDS = 60
_RETRY_SECONDS = 0.25
_CROWDED_RETRY_SECONDS = 5
# Statuses that may pass: too many watchers or connections, or a proxy whose daemon is away.
_PASSING = (429, 502, 503, 504)


class StartingError(NoAnswerError):
    """The daemon has not ended its first poll."""


class Client:
    """Asks one daemon. Fields, states, vendors and codes of a later release are accepted.

    A method raises `CannotTellError` if there is no answer, as when the daemon is away or
    starting, or wants a token; and `RefusedError` if the question is wrong.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:24790",
        token: str | None = None,
        *,
        timeout: float = 3,
        tls: ssl.SSLContext | None = None,
    ) -> None:
        """`timeout` is in seconds. Without `tls`, https trusts the system's authorities."""
        self._transport = Transport(url, token, tls)
        self._timeout = timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection."""
        self._transport.close()

    def resources(self) -> ResourceMap:
        """The resource map."""
        return self._ask("/v1/resources", ResourceMap)

    def node(self) -> Node:
        """The map, the devices and the probes, all of one instant."""
        return _upgraded(self._ask("/v1/node", Node))

    def devices(self) -> tuple[Device, ...]:
        """Every device, counted or not."""
        devices = self._ask("/v1/devices", Devices).devices
        # An earlier release sends no verdicts, and it takes the whole node to derive them.
        return devices if all(device.why for device in devices) else self.node().devices

    def events(
        self,
        limit: int | None = None,
        *,
        device: str | None = None,
        since: str | None = None,
        job: str | None = None,
    ) -> tuple[Event, ...]:
        """The last changes of state, oldest first. `since` is a time, or a duration: `"2h"`."""
        return self._ask(
            "/v1/events", Events, limit=limit, device=device, since=since, job=job
        ).events

    def fit(
        self,
        count: str | float = 1,
        *,
        memory: str | int | None = None,
        type: str | Sequence[str] = (),
        vendor: str | None = None,
        resource: str = "GPU",
        ids: Literal["uuid", "index"] = "uuid",
    ) -> Fit:
        """Whether a job fits, and on which devices. Nothing is reserved.

        `count` is devices or a share of one (`2`, `"400m"`), `memory` is what must be free on each
        (`"20Gi"`), and any of several types will do.
        """
        query = dict(count=count, memory=memory, type=type, vendor=vendor, resource=resource)
        return self._ask("/v1/fit", Fit, **query, ids=ids)

    def is_alive(self) -> bool:
        """Whether the daemon's loop is turning. It needs no token."""
        return self._transport.get("/healthz", {}, self._timeout).status == 200

    def watch(self) -> Iterator[ResourceMap]:
        """The map now, and then at each change. While the daemon is away, it waits."""
        return self._watch("/v1/resources", ResourceMap)

    def watch_node(self) -> Iterator[Node]:
        """Like `watch`, and also when a verdict, a health or a reason changes; not for readings."""
        return map(_upgraded, self._watch("/v1/node", Node))

    def _ask(self, path: str, shape: type[_T], **query: object) -> _T:
        return self._parse(self._transport.get(path, query, self._timeout), shape)

    def _watch(self, path: str, shape: type[_T]) -> Iterator[_T]:
        etag, patience = "", _WAIT_SECONDS + self._timeout
        while True:
            try:
                reply = self._transport.get(path, {"wait": _WAIT_SECONDS}, patience, etag)
                if reply.status == 429:
                    time.sleep(_CROWDED_RETRY_SECONDS)
                if reply.status in (304, 429):
                    continue
                value = self._parse(reply, shape)
            except NoAnswerError:
                time.sleep(_RETRY_SECONDS)
                continue
            if not (etag := reply.etag):
                raise CannotTellError(f"the daemon at {self._transport.url} is too old to watch")
            yield value

    def _parse(self, reply: Reply, shape: type[_T]) -> _T:
        url, status = self._transport.url, reply.status
        try:
            if status == 200:
                return wire.parse(reply.body, shape)
            detail = wire.parse(reply.body, Problem).detail
        except ValidationError:
            detail = "it does not seem to be nodetally"
        else:
            if status == 422:
                raise RefusedError(detail)
            if detail == STARTING:
                raise StartingError(f"the daemon at {url} is starting")
        kind = NoAnswerError if status in _PASSING else CannotTellError
        raise kind(f"{url} answered {status}: {detail}")


def _upgraded(node: Node) -> Node:
    """Fill in what a daemon of an earlier release does not send."""
    if node.why:
        return node
    devices = (replace(with_partition(d), own_fault=_has_own_fault(d)) for d in node.devices)
    return judged(replace(node, devices=tuple(devices)))


def _has_own_fault(device: Device) -> bool:
    is_broken = device.health in (Health.UNHEALTHY, Health.MISSING)
    return is_broken and any(reason.code not in NOT_OWN_FAULTS for reason in device.reasons[:1])
