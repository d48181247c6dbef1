"""The process that tests one device. It sends a line before each step, and then its result."""

import pkgutil
from typing import BinaryIO

from nodetally_probes.api.self_test import SelfTest
from nodetally_probes.vendors import load_vendor
from nodetally_probes.worker.protocol import encode


def run_self_test(vendor: str, uuid: str, address: str, output: BinaryIO) -> None:
    """`address` is empty for a partition."""

    def send(**message: object) -> None:
        output.write(encode(message))
        output.flush()

    test: SelfTest = pkgutil.resolve_name(load_vendor(vendor).quirks.self_test or "")
    result = test(uuid, address or None, lambda name, own: send(step=name, own=own))
    send(**result._asdict())
