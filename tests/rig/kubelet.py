"""The kubelet's device manager and its PodResources service, for tests that take its place.

It does what pkg/kubelet/cm/devicemanager of Kubernetes 1.34 does.
"""

import contextlib
import threading

import grpc

from rig.daemon import eventually
from rig.wire import channel, packed, serving, texts, unpacked

GPU = "nvidia.com/gpu"
_PLUGIN = "/v1beta1.DevicePlugin/"


class DeviceManager:
    def __init__(self, host):
        self.folder = host.root / "var/lib/kubelet/device-plugins"
        self.folder.mkdir(parents=True)
        self._running = contextlib.ExitStack()
        # By resource: the last registration, the channel, and each list that has come.
        self.registrations, self._plugins, self.lists = {}, {}, {}

    def start(self):
        """It deletes every socket in its folder, and has no device until a plugin registers."""
        self.stop()
        for file in self.folder.iterdir():
            if file.is_socket():
                file.unlink()
        self.registrations, self._plugins, self.lists = {}, {}, {}
        socket = self.folder / "kubelet.sock"
        self._running.enter_context(
            serving(socket, "v1beta1.Registration", Register=self._register)
        )
        return self

    def stop(self):
        self._running.close()

    def _register(self, request, call):
        fields = unpacked(request)
        version, endpoint, resource = (fields[number][0].decode() for number in (1, 2, 3))
        assert version == "v1beta1"
        plugin = self._running.enter_context(channel(self.folder / endpoint))
        plugin.unary_unary(f"{_PLUGIN}GetDevicePluginOptions")(b"", timeout=10, wait_for_ready=True)
        self.registrations[resource], self._plugins[resource] = fields, plugin
        arguments = resource, plugin, self.lists.setdefault(resource, []), self._plugins
        threading.Thread(target=self._follow, args=arguments, daemon=True).start()
        return b""

    @staticmethod
    def _follow(resource, plugin, lists, plugins):
        with contextlib.suppress(grpc.RpcError, ValueError):
            for answer in plugin.unary_stream(f"{_PLUGIN}ListAndWatch")(b""):
                lists.append([unpacked(device) for device in unpacked(answer)[1]])
        # It hangs up on whichever plugin has the name by now, which may be a newer one.
        if current := plugins.pop(resource, None):
            current.close()

    def hang_up(self, resource=GPU):
        self._plugins[resource].close()

    def history(self, resource=GPU):
        """The ids that were healthy in each list since this kubelet started."""
        lists = self.lists.get(resource, ())
        return [{d[1][0].decode() for d in found if d[2] == [b"Healthy"]} for found in lists]

    def healthy(self, resource=GPU):
        """None while no plugin is connected, which makes every device unhealthy."""
        history = self.history(resource)
        return history[-1] if history and resource in self._plugins else None

    def comes_to(self, ids, resource=GPU):
        eventually(lambda: self.healthy(resource) == set(ids))

    def call(self, method, request, resource=GPU):
        """With no time limit, as the kubelet sets none."""
        return self._plugins[resource].unary_unary(f"{_PLUGIN}{method}")(request)

    def admit(self, count=1, resource=GPU):
        """The variables of a pod that asks for so many devices. An error of any call fails it."""
        free = sorted(self.healthy(resource))
        answer = self.call("GetPreferredAllocation", packed(packed(free, None, count)), resource)
        preferred = [id for wish in unpacked(answer)[1] for id in texts(wish)[1]]
        chosen = list(dict.fromkeys([*preferred, *free]))[:count]
        (container,) = unpacked(self.call("Allocate", packed(packed(chosen)), resource))[1]
        return {entry[1][0]: entry[2][0] for entry in map(texts, unpacked(container)[1])}


def pod(namespace, name, **containers):
    """Each container is given as the ids of its devices."""
    numa_node_1 = packed(packed(1))
    parts = [packed(name, packed(GPU, ids, numa_node_1)) for name, ids in containers.items()]
    return packed(name, namespace, parts)


def pod_with_claim(namespace, name, device):
    resource = packed(packed("k8s.example.com/claim=x"), "gpu.nodetally.io", "gpu-17", device)
    claim = packed(None, "claim", namespace, resource)
    return packed(name, namespace, packed("main", None, None, None, claim))


def pod_resources(host, pods):
    """Serves the list `pods`, which the test may change."""
    socket = host.root / "var/lib/kubelet/pod-resources/kubelet.sock"
    socket.parent.mkdir(parents=True, exist_ok=True)
    return serving(socket, "v1.PodResourcesLister", List=lambda request, call: packed(list(pods)))
