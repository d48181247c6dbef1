"""Which pod has which device, from the kubelet's PodResources service."""

import os
from collections import defaultdict
from pathlib import Path

from nodetally.api import Pod
from nodetally.facts.pods import Assignments
from nodetally.kubelet.ids import canonical

SOCKET = "var/lib/kubelet/pod-resources/kubelet.sock"
_LIST = "/v1.PodResourcesLister/List"


def read_assignments(socket: Path, seconds: float) -> Assignments:
    """Nothing on a host without a kubelet, or where only root may ask it. Raises OSError."""
    if not os.access(socket, os.W_OK):
        return Assignments()
    # gRPC takes memory, so only a daemon beside a kubelet loads it.
    import grpc

    from nodetally.kubelet import messages_pb2, sockets

    try:
        with sockets.opened(socket.parent) as folder, folder.connect(socket.name) as channel:
            ask = channel.unary_unary(_LIST, bytes, messages_pb2.Pods.FromString)
            answer = ask(b"", timeout=seconds)
    except grpc.RpcError as error:
        raise OSError(error.code().name.lower().replace("_", " ")) from None
    found: defaultdict[str, dict[Pod, None]] = defaultdict(dict)
    for pod in answer.pods:
        for container in pod.containers:
            given = [id for devices in container.devices for id in devices.ids]
            given += [device.name for claim in container.claims for device in claim.devices]
            for id in given:
                found[canonical(id)][Pod(pod.namespace, pod.name, container.name)] = None
    # The kubelet's order changes from one answer to the next.
    return Assignments({id: tuple(sorted(pods)) for id, pods in found.items()})
