"""Offering each relayed resource to the kubelet, through restarts of either side."""

import contextlib
import logging
import time
from collections.abc import Mapping
from copy import copy
from pathlib import Path

import grpc

from nodetally.api import Health, Node, RefusedError
from nodetally.kubelet import messages_pb2 as wire
from nodetally.kubelet import sockets
from nodetally.kubelet.sockets import Folder
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.kubernetes.relay.health import Withdrawn
from nodetally.schedulers.kubernetes.relay.registry import SERVICE, SOCKET, Registry
from nodetally.schedulers.kubernetes.relay.resource import Resource
from nodetally.schedulers.kubernetes.retries import Retries
from nodetally.text import as_label
from nodetally_probes.linux.native import file_stamp

# A kubelet that starts deletes the sockets in its folder, but leaves a subfolder alone.
_OURS = "nodetally"
_REGISTER_SECONDS = 15
# A kubelet asks for the list as soon as it has taken a registration.
_LIST_SECONDS = 30
_LOOK_SECONDS = 1
# NVIDIA's plugin keeps a goroutine for each list that was ever opened, so we open few.
_REREAD_SECONDS = 200
_log = logging.getLogger("nodetally")


def run(feed: Feed, path: Path) -> None:
    """Relay until a signal. `path` is the kubelet's `device-plugins`. Raises RefusedError."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(
            sockets.claimed(path, f"{_OURS}/lock", "nodetally device-plugin")
        )
        own = stack.enter_context(sockets.opened(path / _OURS))
        withdrawn, registry = (
            Withdrawn(own.path / "withdrawn.json"),
            Registry(folder, own, feed.wake),
        )
        withdrawn.learn(feed.node())
        offers: dict[str, _Offer] = {}
        stack.callback(_end_all, offers)
        stack.enter_context(registry.serving())
        rereads = Retries(_REREAD_SECONDS)
        while not feed.is_stopping:
            withdrawn.learn(node := feed.node())
            while not registry.arrivals.empty():
                resource, registration = registry.arrivals.get()
                if replaced := offers.get(resource.name):
                    replaced.end()
                offers[resource.name] = _Offer(resource, registration, folder)
            for name, offer in list(offers.items()):
                if offer.resource.has_ended:
                    _log.warning("%s: the plugin has gone, so the kubelet is offered none", name)
                    offers.pop(name).end()
                else:
                    offer.resource.withdraw(withdrawn.ids)
                    offer.keep_registered()
            if registry.has_resumed and not rereads.seconds_left():
                _settle(registry, [offer.resource for offer in offers.values()], node)
                rereads.failed(0)
            feed.wait(_LOOK_SECONDS)


def _settle(registry: Registry, resources: list[Resource], node: Node | None) -> None:
    """Deal with the list that our last run has left open in a plugin that we went back to.

    NVIDIA's plugin may report a bad GPU on that list alone, so we ask for a new list now and then.
    Only a restart of the plugin drops the old list. The restart waits until it is harmless: the
    plugin cannot start while a GPU is lost, and it forgets the GPUs that it has marked.
    """
    is_unmarked = [resource.read_again() for resource in resources]
    healths = {device.health for device in node.devices} if node else {Health.UNKNOWN}
    if all(is_unmarked) and healths <= {Health.HEALTHY, Health.DEGRADED}:
        _log.info("every device works, so the plugins are made to start over")
        registry.restart_plugins()


def _end_all(offers: Mapping[str, "_Offer"]) -> None:
    for offer in offers.values():
        offer.end()


class _Offer:
    """Our socket for one resource, and its registration with the kubelet."""

    def __init__(self, resource: Resource, registration: wire.Registration, folder: Folder) -> None:
        self.resource, self._registration, self._folder = resource, copy(registration), folder
        self._registration.endpoint = f"{_OURS}-{as_label(resource.name, 40)}.sock"
        self._server: grpc.Server | None = None
        # The kubelet's socket and the number of closed lists, as they were when we last registered.
        self._registered: tuple[str, int] | None = None
        self._registered_at = 0.0
        self._trouble = ""

    def keep_registered(self) -> None:
        """Serve and register again if the kubelet has restarted, or has hung up."""
        try:
            if (
                self._server is None
                or not (self._folder.path / self._registration.endpoint).exists()
            ):
                self._stop_serving()
                self._server = self._folder.serve(self._registration.endpoint, [self.resource])
            if self._must_register():
                self._register()
        except (grpc.RpcError, RefusedError) as error:
            trouble = error.details() if isinstance(error, grpc.RpcError) else str(error)
            if trouble != self._trouble:
                _log.warning("%s cannot be registered yet: %s", self.resource.name, trouble)
            self._trouble = trouble or ""

    def end(self) -> None:
        """Stop serving. The kubelet then counts all of the resource's devices as unhealthy."""
        self._stop_serving()
        self.resource.close()

    def _must_register(self) -> bool:
        if self._registered is None or self._registered[0] != self._kubelet():
            return True
        has_hung_up = self.resource.closed_lists != self._registered[1]
        is_overdue = time.monotonic() > self._registered_at + _LIST_SECONDS
        return not self.resource.open_lists and (has_hung_up or is_overdue)

    def _register(self) -> None:
        state = self._kubelet(), self.resource.closed_lists
        with self._folder.connect(SOCKET) as kubelet:
            register = kubelet.unary_unary(f"/{SERVICE}/Register", bytes, bytes)
            register(self._registration.SerializeToString(), timeout=_REGISTER_SECONDS)
        self._registered, self._registered_at, self._trouble = state, time.monotonic(), ""
        _log.info("%s is registered with the kubelet", self.resource.name)

    def _kubelet(self) -> str:
        return file_stamp(str(self._folder.path / SOCKET))

    def _stop_serving(self) -> None:
        if self._server:
            # A server removes its socket as it stops, so the next one must wait for that.
            self._server.stop(grace=None).wait()
        self._server = self._registered = None
