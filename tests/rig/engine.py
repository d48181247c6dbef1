"""The real engine on a manual clock, with sources whose facts a test supplies."""

import asyncio
import contextlib
from decimal import Decimal

from nodetally.engine.engine import Engine
from nodetally.facts.host import HostFacts, Machine
from nodetally.facts.vendors import Answer, VendorReport
from nodetally.settings import Settings
from nodetally_probes.api import DeviceReport, Identity, Listing, ProbeState
from rig.clock import ManualClock

ADDRESS = "0000:18:00.0"


class Scripted:
    """A source that says what it is told to, and whose run raises what it is handed."""

    def __init__(self, publish):
        self.publish, self.starts, self.errors = publish, 0, asyncio.Queue()

    async def poll(self):
        pass

    async def run(self):
        self.starts += 1
        raise await self.errors.get()


class Bench:
    """A node with one NVIDIA GPU, and a source called `extra`."""

    def __init__(self, folder, **settings):
        self.clock = ManualClock()
        checked = Settings.model_validate({"state_dir": folder, **settings})
        self.engine = Engine(checked, {}, self.clock, is_owner=True)
        self.store = self.engine.store
        self.host, self.nvidia, self.extra = (
            self.engine.attach(name, Scripted) for name in ("host", "nvidia", "extra")
        )
        facts = HostFacts("gpu-17", Machine({}, "a boot", 8, 2**33), Decimal(8), 2**33)
        self.host.publish(facts)
        self.poll()

    def poll(self, **report):
        now = self.clock.now()
        gpu = DeviceReport(Identity("GPU-1", ADDRESS, "NVIDIA L4", 0), **report)
        self.nvidia.publish(
            VendorReport(ProbeState.OK, "", Listing(("0",)), (Answer(gpu, now),), now)
        )

    @property
    def node(self):
        return self.store.node()

    @property
    def codes(self):
        return [reason.code for reason in self.node.devices[0].reasons]

    @contextlib.asynccontextmanager
    async def running(self, *jobs):
        tasks = [asyncio.create_task(job) for job in (self.engine.run(), *jobs)]
        await self.clock.advance()
        try:
            yield tasks[0]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
