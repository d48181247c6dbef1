"""Protocol buffers packed by hand, so that a slip in our own .proto cannot cancel out; and gRPC."""

import contextlib
import os
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import grpc


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _next_varint(stream):
    number = shift = 0
    while (byte := next(stream)) & 128:
        number, shift = number | (byte & 127) << shift, shift + 7
    return number | byte << shift


def packed(*fields):
    """Fields numbered from 1. A list is a repeated field, and None is one that is absent."""
    data = b""
    for number, field in enumerate(fields, 1):
        for value in field if isinstance(field, list) else [] if field is None else [field]:
            if isinstance(value, int):
                data += _varint(number << 3) + _varint(value)
            else:
                content = value.encode() if isinstance(value, str) else value
                data += _varint(number << 3 | 2) + _varint(len(content)) + content
    return data


def unpacked(data):
    """The values of each field, as bytes or as numbers."""
    fields, stream = defaultdict(list), iter(data)
    for tag in stream:
        assert tag & 7 in (0, 2)
        number = _next_varint(stream)
        fields[tag >> 3].append(bytes(next(stream) for _ in range(number)) if tag & 7 else number)
    return fields


def texts(message):
    return {n: [text.decode() for text in found] for n, found in unpacked(message).items()}


@contextlib.contextmanager
def address_of(socket):
    """The whole path is too long for a socket."""
    folder = os.open(socket.parent, os.O_RDONLY)
    try:
        yield f"unix:/proc/self/fd/{folder}/{socket.name}"
    finally:
        os.close(folder)


@contextlib.contextmanager
def channel(socket):
    options = [("grpc.use_local_subchannel_pool", 1)]
    with address_of(socket) as address, grpc.insecure_channel(address, options) as opened:
        yield opened


@contextlib.contextmanager
def serving(socket, service, **methods):
    """Each method takes the request's bytes and the call. `ListAndWatch` is a stream."""
    handlers = {
        name: grpc.unary_stream_rpc_method_handler(method)
        if name == "ListAndWatch"
        else grpc.unary_unary_rpc_method_handler(method)
        for name, method in methods.items()
    }
    services = [grpc.method_handlers_generic_handler(service, handlers)]
    with address_of(socket) as address:
        server = grpc.server(ThreadPoolExecutor(16), services)
        server.add_insecure_port(address)
        server.start()
        try:
            yield
        finally:
            server.stop(None).wait()
