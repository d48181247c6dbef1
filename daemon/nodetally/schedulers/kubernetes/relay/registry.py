"""Taking device plugins' registrations in the kubelet's place, and finding them after a restart."""

import contextlib
import logging
import os
import queue
from collections.abc import Callable, Iterator
from pathlib import Path

import grpc
from google.protobuf.message import DecodeError

from nodetally.kubelet import messages_pb2 as wire
from nodetally.kubelet.sockets import Folder
from nodetally.schedulers.kubernetes.relay.resource import PLUGIN, Resource
from nodetally.text import as_label

SERVICE = "v1beta1.Registration"
SOCKET = "kubelet.sock"
# SOCKET is a link to this socket, so that we can listen anew without the plugins noticing.
_LISTENING = "relay.sock"
# The kubelet waits equally long for a plugin's socket.
_CONNECT_SECONDS = 10
_log = logging.getLogger("nodetally")


class Registry:
    """Takes registrations in gRPC's threads, and hands them to the main thread in `arrivals`."""

    def __init__(self, kubelets: Folder, own: Folder, wake: Callable[[], None]) -> None:
        self._kubelets, self._own, self._wake = kubelets, own, wake
        self.arrivals: queue.SimpleQueue[tuple[Resource, wire.Registration]] = queue.SimpleQueue()
        # Whether the plugins are still those that an earlier run of ours has talked to.
        self.has_resumed = False

    @contextlib.contextmanager
    def serving(self) -> Iterator[None]:
        """Listen, and go back to the plugins that are running. Raises RefusedError."""
        method: grpc.RpcMethodHandler[wire.Registration, bytes]
        method = grpc.unary_unary_rpc_method_handler(self._register, wire.Registration.FromString)
        service = grpc.method_handlers_generic_handler(SERVICE, {"Register": method})
        server, link = self._own.serve(_LISTENING, [service]), self._own.path / SOCKET
        try:
            remembered = sorted(self._own.path.glob("*.registration"))
            self.has_resumed = bool([file for file in remembered if self._resume(file)])
            if not (self.has_resumed and link.is_symlink()):
                self.restart_plugins()
            _log.info("device plugins can register at %s", link)
            yield
        finally:
            server.stop(grace=None).wait()

    def restart_plugins(self) -> None:
        """Make SOCKET anew, at which NVIDIA's plugin starts over and registers again."""
        (link := self._own.path / SOCKET).unlink(missing_ok=True)
        link.symlink_to(_LISTENING)
        self.has_resumed = False

    def _register(self, asked: wire.Registration, call: grpc.ServicerContext) -> bytes:
        # NVIDIA's socket lies in the kubelet's folder wherever it registers. A plugin that was
        # given our folder in place of the kubelet's has put its socket into ours.
        folder = self._own if (self._own.path / asked.endpoint).is_socket() else self._kubelets
        if not self._take(asked, folder.connect(asked.endpoint), wait=True):
            cause = f"no device plugin answers at {asked.endpoint!r} in {folder.path}"
            _log.warning("%r is not relayed: %s", asked.resource_name, cause)
            call.abort(grpc.StatusCode.UNAVAILABLE, cause)
        self._remember(asked, folder.path / asked.endpoint)
        return b""

    def _take(self, registration: wire.Registration, plugin: grpc.Channel, wait: bool) -> bool:
        try:
            ask = plugin.unary_unary(f"{PLUGIN}GetDevicePluginOptions", bytes, bytes)
            ask(b"", timeout=_CONNECT_SECONDS, wait_for_ready=wait)
        except grpc.RpcError:
            plugin.close()
            return False
        self.arrivals.put((Resource(registration.resource_name, plugin, self._wake), registration))
        self._wake()
        return True

    def _remember(self, registration: wire.Registration, socket: Path) -> None:
        """Store the registration, and a hard link to the socket, which a kubelet may delete."""
        file = self._own.path / f"{as_label(registration.resource_name, 40)}.registration"
        try:
            file.with_suffix(".plugin").unlink(missing_ok=True)
            file.write_bytes(registration.SerializeToString())
            os.link(socket, file.with_suffix(".plugin"))
        except OSError as error:
            _log.warning("our next start will have to restart the plugin: %s", error)

    def _resume(self, file: Path) -> bool:
        try:
            registration = wire.Registration.FromString(file.read_bytes())
        except (OSError, DecodeError):
            return False
        return self._take(registration, self._own.connect(f"{file.stem}.plugin"), wait=False)
