"""The listening socket. This module loads none of the web libraries."""

import contextlib
import socket
import ssl
from typing import NamedTuple

from nodetally.server.limits import UNSENT_BYTES, Connections
from nodetally.settings import Settings, SettingsError
from nodetally.settings.values import Address

BACKLOG = 4096
# From linux/tcp.h. A Python that was built for an old glibc, as the packages' is, lacks the name.
_TCP_NOTSENT_LOWAT = 25


class Endpoint(NamedTuple):
    """A bound socket, and how it is to be served."""

    listener: socket.socket
    address: Address
    tls: ssl.SSLContext | None
    connections: Connections


def listen(settings: Settings) -> socket.socket:
    """Bind before anything else is started. `[::]` takes IPv4 as well."""
    host, port = settings.listen
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        listener = socket.create_server(
            (host, port),
            family=socket.AF_INET6 if ":" in host else socket.AF_INET,
            backlog=BACKLOG,
            dualstack_ipv6=host == "::",
        )
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SettingsError(f"listen: cannot listen on {settings.listen}: {cause}") from None
    # Connections inherit this. Without it, the kernel takes megabytes for each slow reader.
    with contextlib.suppress(OSError):  # Kernels before 3.12 lack this option.
        listener.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, UNSENT_BYTES)
    return listener
