"""gRPC over the Unix sockets in a kubelet's folders. It needs the extra `nodetally[kubernetes]`."""

import contextlib
import fcntl
import logging
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import grpc

from nodetally.api import RefusedError
from nodetally.system.locks import try_lock

_THREADS = 8
_OPTIONS = (
    # A peer that restarts has a new socket under the old name, so no connection may be reused.
    ("grpc.use_local_subchannel_pool", 1),
    # gRPC would send the socket's path here, which strict servers refuse.
    ("grpc.default_authority", "localhost"),
)
_log = logging.getLogger("nodetally")


class Folder(NamedTuple):
    """An open folder. A socket is reached by the descriptor, as its path must fit 107 bytes."""

    path: Path
    descriptor: int

    def connect(self, name: str) -> grpc.Channel:
        """A channel to a socket. It connects at its first call."""
        return grpc.insecure_channel(self._address(name), _OPTIONS)

    def serve(self, name: str, services: list[grpc.GenericRpcHandler]) -> grpc.Server:
        """Replaces a socket that a crash has left; stopping removes it. Raises RefusedError."""
        server = grpc.server(ThreadPoolExecutor(_THREADS), services)
        try:
            server.add_insecure_port(self._address(name))
        except RuntimeError:
            raise RefusedError(f"cannot listen on {self.path / name}") from None
        server.start()
        return server

    def _address(self, name: str) -> str:
        return f"unix:/proc/self/fd/{self.descriptor}/{name}"


@contextlib.contextmanager
def opened(path: Path) -> Iterator[Folder]:
    """Raises OSError."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield Folder(path, descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def claimed(path: Path, lock_name: str, command: str) -> Iterator[Folder]:
    """A kubelet's folder, in which only one `command` serves at a time. Raises RefusedError."""
    with contextlib.ExitStack() as stack:
        try:
            if not path.is_dir():
                _log.warning("no kubelet has made %s; is --kubelet-dir right?", path)
            (path / lock_name).parent.mkdir(parents=True, exist_ok=True)
            lock = stack.enter_context((path / lock_name).open("a"))
            folder = stack.enter_context(opened(path))
        except OSError as error:
            raise RefusedError(f"cannot serve the kubelet in {path}: {error}") from None
        if not try_lock(lock.fileno(), fcntl.LOCK_EX):
            raise RefusedError(f"another `{command}` serves {path}")
        yield folder
