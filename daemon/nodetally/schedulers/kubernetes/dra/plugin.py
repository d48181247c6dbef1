"""The gRPC server that the kubelet finds in its folder `plugins_registry`."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import Message

from nodetally.kubelet import messages_pb2 as wire
from nodetally.kubelet import sockets
from nodetally.schedulers.kubernetes.dra.claims import ClaimError
from nodetally.schedulers.kubernetes.dra.gpus import DRIVER
from nodetally.schedulers.kubernetes.dra.preparer import Preparer
from nodetally.schedulers.kubernetes.errors import ClusterError

_REGISTRATION = "pluginregistration.Registration"
_DRA = "k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin"
_log = logging.getLogger("nodetally")


@contextlib.contextmanager
def serving(registry: Path, preparer: Preparer) -> Iterator[None]:
    """Serve, then remove the socket, which tells the kubelet we are gone. Raises RefusedError."""
    # The kubelet passes over a file whose name begins with a dot.
    with sockets.claimed(registry, f".{DRIVER}.lock", "nodetally kubernetes --dra") as folder:
        server = folder.serve(f"{DRIVER}.sock", _Calls(preparer).services())
        try:
            yield
        finally:
            server.stop(grace=2).wait()


class _Calls:
    def __init__(self, preparer: Preparer) -> None:
        self._preparer = preparer

    def services(self) -> list[grpc.GenericRpcHandler]:
        registration = {
            "GetInfo": _method(wire.Empty, self._describe),
            "NotifyRegistrationStatus": _method(wire.RegistrationStatus, self._notice),
        }
        dra = {
            "NodePrepareResources": _method(wire.Claims, self._prepare),
            "NodeUnprepareResources": _method(wire.Claims, self._unprepare),
        }
        return [
            grpc.method_handlers_generic_handler(_REGISTRATION, registration),
            grpc.method_handlers_generic_handler(_DRA, dra),
        ]

    def _describe(self, _: wire.Empty) -> wire.PluginInfo:
        return wire.PluginInfo(type="DRAPlugin", name=DRIVER, supported_versions=["v1.DRAPlugin"])

    def _notice(self, status: wire.RegistrationStatus) -> wire.Empty:
        if status.plugin_registered:
            _log.info("the kubelet has registered %s", DRIVER)
            self._preparer.registered()
        else:
            _log.warning("the kubelet refuses %s: %s", DRIVER, status.error)
        return wire.Empty()

    def _prepare(self, asked: wire.Claims) -> wire.Preparations:
        return wire.Preparations(claims={c.uid: self._prepare_one(c) for c in asked.claims})

    def _prepare_one(self, claim: wire.Claim) -> wire.Preparation:
        try:
            held = self._preparer.prepare(claim.namespace, claim.name, claim.uid)
        except (ClaimError, ClusterError, OSError) as error:
            _log.warning("the claim %s/%s is refused: %s", claim.namespace, claim.name, error)
            return wire.Preparation(error=str(error))
        pool = self._preparer.node_name
        devices = (
            wire.Device(
                request_names=[h.request],
                pool_name=pool,
                device_name=h.name,
                cdi_device_ids=[h.cdi_id],
            )
            for h in held
        )
        return wire.Preparation(devices=devices)

    def _unprepare(self, asked: wire.Claims) -> wire.Releases:
        return wire.Releases(claims={c.uid: self._unprepare_one(c) for c in asked.claims})

    def _unprepare_one(self, claim: wire.Claim) -> wire.Release:
        try:
            self._preparer.unprepare(claim.uid)
        except (ClaimError, OSError) as error:
            return wire.Release(error=str(error))
        return wire.Release()


def _method(takes: type[Message], call: Callable[[Any], Message]) -> Any:
    return grpc.unary_unary_rpc_method_handler(
        lambda request, _: call(request), takes.FromString, lambda reply: reply.SerializeToString()
    )
