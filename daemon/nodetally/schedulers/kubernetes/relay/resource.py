"""One resource of a vendor's device plugin, served to the kubelet with only its health changed."""

import contextlib
import logging
import threading
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import grpc

from nodetally.kubelet import messages_pb2 as wire
from nodetally.kubelet.ids import canonical

PLUGIN = "/v1beta1.DevicePlugin/"
_UNHEALTHY = "Unhealthy"
# The kubelet admits one pod at a time, and sets no time limit on asking for a preference.
_ANSWER_SECONDS = 10
# For a call with no time limit, gRPC reports a remaining time that is too large to pass on.
_LONGEST_CALL_SECONDS = 24 * 3600
_log = logging.getLogger("nodetally")


class Resource(grpc.GenericRpcHandler):
    """Keeps one connection and one list open to the plugin, however often the kubelet restarts.

    NVIDIA's plugin reports a bad GPU on just one of its lists, and may pick a list that was closed.
    """

    def __init__(self, name: str, plugin: grpc.Channel, wake: Callable[[], None]) -> None:
        """`wake` is called when the plugin or the kubelet has gone away."""
        self.name, self._plugin, self._wake = name, plugin, wake
        self.has_ended = False
        # How many lists the kubelet has open, and how many it has closed.
        self.open_lists = self.closed_lists = 0
        self._changed = threading.Condition()
        self._theirs: bytes | None = None
        self._withdrawn: Mapping[str, str] = {}
        # The withdrawn ids that the plugin lists, each with its cause.
        self._overruled: dict[str, str] = {}
        self._ours: bytes | None = None
        threading.Thread(target=self._follow_plugin, daemon=True).start()

    def withdraw(self, ids: Mapping[str, str]) -> None:
        """From now on, override the health of exactly these canonical ids with `Unhealthy`."""
        with self._changed:
            if ids != self._withdrawn:
                self._withdrawn = ids
                self._relist()

    def read_again(self) -> bool:
        """Ask the plugin for a new list. Returns whether it calls all of its devices healthy."""
        before = self._theirs
        try:
            ask = self._plugin.unary_stream(f"{PLUGIN}ListAndWatch", bytes, bytes)
            devices = next(lists := ask(b"", timeout=_ANSWER_SECONDS))
            lists.cancel()
        except (grpc.RpcError, StopIteration):
            return False
        with self._changed:
            # If the open list has sent an update meanwhile, that update is at least as new.
            if self._theirs is before:
                self._theirs = devices
                self._relist()
        return all(d.health != _UNHEALTHY for d in wire.DeviceList.FromString(devices).devices)

    def close(self) -> None:
        """Hang up on the plugin, which ends the kubelet's list too."""
        self._plugin.close()

    def service(self, details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        """Requests and replies stay bytes, so that fields which we do not know pass as well."""
        if details.method == f"{PLUGIN}ListAndWatch":
            return grpc.unary_stream_rpc_method_handler(self._list)
        if details.method == f"{PLUGIN}GetPreferredAllocation":
            return grpc.unary_unary_rpc_method_handler(partial(self._prefer, details.method))
        return grpc.unary_unary_rpc_method_handler(partial(self._pass_on, details.method))

    def _pass_on(self, method: str, request: bytes, call: grpc.ServicerContext) -> bytes:
        seconds = min(call.time_remaining(), _LONGEST_CALL_SECONDS)
        try:
            return self._plugin.unary_unary(method, bytes, bytes)(request, timeout=seconds)
        except grpc.RpcError as error:
            call.abort(error.code(), error.details() or "")

    def _prefer(self, method: str, request: bytes, _: grpc.ServicerContext) -> bytes:
        """Pass on a request for a preference, and answer with none if the plugin fails.

        NVIDIA's plugin queries every GPU for this call, so one bad GPU would fail every pod.
        """
        try:
            ask = self._plugin.unary_unary(method, bytes, bytes)
            return ask(request, timeout=_ANSWER_SECONDS)
        except grpc.RpcError as error:
            _log.warning(
                "%s: the kubelet chooses, as the plugin cannot: %s", self.name, error.details()
            )
            return b""

    def _list(self, _: bytes, call: grpc.ServicerContext) -> Iterator[bytes]:
        sent = None

        def has_news() -> bool:
            return self._ours != sent or self.has_ended or not call.is_active()

        with self._changed:
            self.open_lists += 1
        if not call.add_callback(self._list_closed):
            self._list_closed()
        while True:
            with self._changed:
                self._changed.wait_for(has_news)
                if self.has_ended or not call.is_active():
                    return
                sent = self._ours
            yield sent or b""

    def _list_closed(self) -> None:
        with self._changed:
            self.open_lists -= 1
            self.closed_lists += 1
            self._changed.notify_all()
        self._wake()

    def _follow_plugin(self) -> None:
        # A channel that we have closed meanwhile raises ValueError.
        with contextlib.suppress(grpc.RpcError, ValueError):
            for devices in self._plugin.unary_stream(f"{PLUGIN}ListAndWatch", bytes, bytes)(b""):
                with self._changed:
                    self._theirs = devices
                    self._relist()
        with self._changed:
            self.has_ended = True
            self._changed.notify_all()
        self._wake()

    def _relist(self) -> None:
        if self._theirs is None:
            return
        listed, overruled = wire.DeviceList.FromString(self._theirs), {}
        for device in listed.devices:
            if why := self._withdrawn.get(id := canonical(device.id)):
                device.health, overruled[id] = _UNHEALTHY, why
        for id in sorted(overruled.keys() - self._overruled.keys()):
            _log.warning("%s: %s is unhealthy: %s", self.name, id, overruled[id])
        for id in sorted(self._overruled.keys() - overruled.keys()):
            _log.info("%s: %s is no longer withdrawn", self.name, id)
        self._ours, self._overruled = listed.SerializeToString(), overruled
        self._changed.notify_all()
