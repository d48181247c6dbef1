"""A stand-in for NVIDIA's device plugin, which does what k8s-device-plugin 0.20 does.

Its start and restarts follow cmd/nvidia-device-plugin/main.go, its calls internal/plugin/server.go,
and the field numbers k8s.io/kubelet's pkg/apis/deviceplugin/v1beta1. As a program, it takes the
GPUs' UUIDs as arguments and `KUBELET_SOCKET` from the environment.
"""

import contextlib
import os
import queue
import sys
import threading
import time
from pathlib import Path

import grpc

from rig.wire import channel, packed, serving, texts, unpacked

# `pre_start_required` is false, and `get_preferred_allocation_available` true.
OPTIONS = packed(None, 1)


class NvidiaPlugin:
    def __init__(self, folder, kubelet_socket, ids, resource="nvidia.com/gpu", retry_seconds=30):
        self.ids, self.resource, self.starts = list(ids), resource, 0
        # With a GPU that gives no handle, it can neither start nor say what it prefers.
        self.has_lost_gpu = False
        self._socket = folder / f"nvidia-{resource.partition('/')[2]}.sock"
        self._kubelet, self._retry_seconds = kubelet_socket, retry_seconds
        self._ended, self._events = threading.Event(), queue.SimpleQueue()
        self._thread = threading.Thread(target=self.run, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._ended.set()
        self._thread.join()

    def hear_xid(self, id):
        """One of its lists, open or not, tells of that. The device never becomes healthy again."""
        self._events.put(id)

    def run(self):
        while not self._ended.is_set() and self._kubelet.parent.is_dir() and not self.has_lost_gpu:
            with contextlib.ExitStack() as stack:
                made, retry_at = self._made(), float("inf")
                try:
                    self._start(stack)
                except grpc.RpcError:
                    stack.close()
                    retry_at = time.monotonic() + self._retry_seconds
                # It starts over when the socket at which it registers is made, and not before.
                while self._made() in (made, None) and time.monotonic() < retry_at:
                    if self._ended.wait(0.05):
                        break

    def _made(self):
        with contextlib.suppress(FileNotFoundError):
            found = self._kubelet.lstat()
            return found.st_ino, found.st_mtime_ns

    def _start(self, stack):
        self._health, self._stopped = dict.fromkeys(self.ids, "Healthy"), threading.Event()
        # Each start has a channel of its own, so no list of an earlier start takes its news.
        self._events = queue.SimpleQueue()
        stack.callback(self._stopped.set)
        methods = dict(
            GetDevicePluginOptions=lambda request, call: OPTIONS,
            ListAndWatch=self._list,
            GetPreferredAllocation=self._prefer,
            Allocate=self._allocate,
            PreStartContainer=lambda request, call: b"",
        )
        stack.enter_context(serving(self._socket, "v1beta1.DevicePlugin", **methods))
        with channel(self._kubelet) as kubelet:
            request = packed("v1beta1", self._socket.name, self.resource, OPTIONS)
            register = kubelet.unary_unary("/v1beta1.Registration/Register")
            register(request, timeout=15, wait_for_ready=True)
        self.starts += 1

    def _list(self, request, call):
        health, stopped, events = self._health, self._stopped, self._events

        def devices():
            numa_node_1 = packed(packed(1))
            return packed([packed(id, state, numa_node_1) for id, state in health.items()])

        yield devices()
        # Like the original, this does not notice that its caller has gone.
        while not stopped.is_set():
            with contextlib.suppress(queue.Empty):
                health[events.get(timeout=0.05)] = "Unhealthy"
                yield devices()

    def _prefer(self, request, call):
        if self.has_lost_gpu:
            call.abort(
                grpc.StatusCode.UNKNOWN, "error getting list of preferred allocation devices"
            )
        wishes = map(unpacked, unpacked(request)[1])
        return packed([packed(sorted(wish[1], key=self._place)[: wish[3][0]]) for wish in wishes])

    def _place(self, id):
        return self.ids.index(id.decode())

    def _allocate(self, request, call):
        answers = []
        for ids in (texts(container)[1] for container in unpacked(request)[1]):
            if unknown := set(ids) - set(self.ids):
                call.abort(grpc.StatusCode.UNKNOWN, f"unknown device: {unknown.pop()}")
            uuids = dict.fromkeys(id.partition("::")[0] for id in ids)
            answers.append(packed(packed("NVIDIA_VISIBLE_DEVICES", ",".join(uuids))))
        return packed(answers)


if __name__ == "__main__":
    plugins = Path("/var/lib/kubelet/device-plugins")
    registry = Path(os.environ.get("KUBELET_SOCKET", plugins / "kubelet.sock"))
    NvidiaPlugin(plugins, registry, sys.argv[1:]).run()
    sys.exit("the folder of KUBELET_SOCKET is absent")
