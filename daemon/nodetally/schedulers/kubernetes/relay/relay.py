"""Taking device plugins' registrations in the kubelet's place, and registering in theirs."""

import contextlib
import logging
import queue
import time
from collections.abc import Mapping
from pathlib import Path

import grpc

from nodetally.api import RefusedError
from nodetally.kubelet import messages_pb2 as wire
from nodetally.kubelet import sockets
from nodetally.kubelet.sockets import Folder
from nodetally.schedulers.feed import Feed
from nodetally.schedulers.kubernetes.relay.health import Withdrawn
from nodetally.schedulers.kubernetes.relay.resource import Resource
from nodetally.text import as_label
from nodetally_probes.linux.native import file_stamp

_REGISTRATION = "v1beta1.Registration"
# A kubelet that starts deletes the sockets in its folder, but leaves a subfolder alone.
_OURS, _KUBELET = "nodetally", "kubelet.sock"
# The kubelet waits as long for a plugin's socket.
_CONNECT_SECONDS = 10
# A kubelet asks for the list as soon as it has taken a registration.
_LIST_SECONDS = 30
_LOOK_SECONDS = 1
_log = logging.getLogger("nodetally")


def run(feed: Feed, path: Path) -> None:
    """Relay until a signal. `path` is the kubelet's `device-plugins`. Raises RefusedError."""
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(
            sockets.claimed(path, f"{_OURS}/lock", "nodetally device-plugin")
        )
        own = stack.enter_context(sockets.opened(path / _OURS))
        withdrawn, arrivals = Withdrawn(own.path / "withdrawn.json"), _Arrivals(feed, folder, own)
        offers: dict[str, _Offer] = {}
        stack.callback(_end_all, offers)
        # NVIDIA's plugin starts over, and registers, whenever this socket is made.
        registry = own.serve(_KUBELET, [arrivals.service()])
        stack.callback(lambda: registry.stop(grace=None).wait())
        _log.info("waiting for a device plugin to register at %s", own.path / _KUBELET)
        while not feed.is_stopping:
            withdrawn.learn(feed.node())
            while not arrivals.queue.empty():
                offer = arrivals.queue.get()
                if replaced := offers.get(offer.resource.name):
                    replaced.end()
                offers[offer.resource.name] = offer
            for name, offer in list(offers.items()):
                if offer.resource.has_ended:
                    _log.warning("%s: the plugin has gone, so the kubelet is offered none", name)
                    offers.pop(name).end()
                else:
                    offer.resource.withdraw(withdrawn.ids)
                    offer.keep_registered()
            feed.wait(_LOOK_SECONDS)


def _end_all(offers: Mapping[str, "_Offer"]) -> None:
    for offer in offers.values():
        offer.end()


class _Offer:
    """Our socket for one resource, and its registration with the kubelet."""

    def __init__(self, resource: Resource, registration: wire.Registration, folder: Folder) -> None:
        self.resource, self._registration, self._folder = resource, registration, folder
        registration.endpoint = f"{_OURS}-{as_label(resource.name, 40)}.sock"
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
        """The kubelet then counts all of the resource's devices as unhealthy."""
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
        with self._folder.connect(_KUBELET) as kubelet:
            register = kubelet.unary_unary(f"/{_REGISTRATION}/Register", bytes, bytes)
            register(self._registration.SerializeToString(), timeout=_CONNECT_SECONDS)
        self._registered, self._registered_at, self._trouble = state, time.monotonic(), ""
        _log.info("%s is registered with the kubelet", self.resource.name)

    def _kubelet(self) -> str:
        return file_stamp(str(self._folder.path / _KUBELET))

    def _stop_serving(self) -> None:
        if self._server:
            # A server removes its socket as it stops, so the next one must wait for that.
            self._server.stop(grace=None).wait()
        self._server = self._registered = None


class _Arrivals:
    """Answers a plugin's Register, in one of gRPC's threads, and hands it to the main one."""

    def __init__(self, feed: Feed, kubelets: Folder, own: Folder) -> None:
        self._feed, self._kubelets, self._own = feed, kubelets, own
        self.queue: queue.SimpleQueue[_Offer] = queue.SimpleQueue()

    def service(self) -> grpc.GenericRpcHandler:
        method: grpc.RpcMethodHandler[wire.Registration, bytes]
        method = grpc.unary_unary_rpc_method_handler(self._register, wire.Registration.FromString)
        return grpc.method_handlers_generic_handler(_REGISTRATION, {"Register": method})

    def _register(self, asked: wire.Registration, call: grpc.ServicerContext) -> bytes:
        # NVIDIA's socket lies in the kubelet's folder wherever it registers. A plugin that was
        # given our folder in place of the kubelet's has put its socket into ours.
        folder = self._own if (self._own.path / asked.endpoint).is_socket() else self._kubelets
        plugin = folder.connect(asked.endpoint)
        try:
            grpc.channel_ready_future(plugin).result(_CONNECT_SECONDS)
        except grpc.FutureTimeoutError:
            plugin.close()
            cause = f"nothing answers at {asked.endpoint!r} in {folder.path}"
            _log.warning("%r is not relayed: %s", asked.resource_name, cause)
            call.abort(grpc.StatusCode.UNAVAILABLE, cause)
        resource = Resource(asked.resource_name, plugin, self._feed.wake)
        self.queue.put(_Offer(resource, asked, self._kubelets))
        self._feed.wake()
        return b""
