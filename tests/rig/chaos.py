"""Random faults and repairs under a running daemon, with the promises checked all along.

The short form adds slack to each time limit, for a shared machine. `make chaos` adds none.
"""

import contextlib
import json
import math
import os
import random
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetally.state import marks
from nodetally.state.records import Mark
from rig.ports import Port
from rig.programs import free_port

STEPS = int(os.environ.get("CHAOS_STEPS", "40"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
SLACK = 0 if "CHAOS_STEPS" in os.environ else 5
INTERVAL, DEADLINE = 0.2, 1.0
# A GPU that hangs holding the library's lock delays the others, until a new worker has opened.
LOCK_DELAY = DEADLINE + 1
MAX_AGE = 2 * (INTERVAL + DEADLINE) + LOCK_DELAY + SLACK
BOUND = INTERVAL + DEADLINE + 1 + SLACK
DEVICE_FAULTS = ("lost", "hang", "crash", "unlist", "unplug", "unfit", "cordon")


class Adapter(NamedTuple):
    """What a scheduler makes of the map."""

    # Gives the UUIDs that may get work.
    offers: Callable[[], set]
    # It hears of a change at once, and then needs the scheduler's server.
    delay: float = 2 + SLACK
    # If so, one bad device takes the good ones with it.
    drains_whole_node: bool = False


@dataclass
class Subject:
    """What the test knows of one card."""

    card: object
    vendor: str
    fault: str | None = None
    broken_at: float | None = None
    # Who has offered it, if it was not touched since.
    trusted: set = field(default_factory=set)
    repaired_at: float = -math.inf


class Chaos:
    """A test may add to `adapters`, by name."""

    def __init__(self, host, serve):
        self.adapters, self.port = {}, free_port()
        self.host, self.serve, self.random = host, serve, random.Random(SEED)
        self.subjects = [Subject(card, "nvidia") for card in host.add_nvidia(6)]
        self.subjects += [Subject(card, "metax") for card in host.add_metax(3)]
        host.nvml.set(lock_us=100)
        host.log("Linux version 6.8.0")
        self.network = Port(host, "mlx5_0")
        self.set_check(0)
        self.driver_broken_at = self.node_broken_at = None
        self.locked_until = -math.inf
        # Every card's power draw is a serial number, so each reading tells how old it is.
        self.superseded_at = []
        self.actions, self.slowest, self.views = Counter(), Counter(), 0
        self.recent = deque(maxlen=12)
        self.start()

    def start(self):
        config = self.host.folder / "config.toml"
        command = ["/bin/sh", "-c", f"read status <{self.host.root}/status; exit $status"]
        config.write_text(f"[checks.site]\ncommand = {json.dumps(command)}\ninterval = {INTERVAL}")
        times = {"interval": INTERVAL, "deadline": DEADLINE, "max_age": MAX_AGE}
        env = {"NODETALLY_CONFIG": str(config)}
        self.daemon = self.serve(env=env, listen=f"127.0.0.1:{self.port}", **times)
        self.daemon.settled()

    def step(self, harmless=False):
        broken = [subject for subject in self.subjects if subject.fault]
        weights = {
            self.break_device: 10 * (len(broken) < 4),
            self.repair_device: 4 * len(broken),
            self.kill_worker: 3,
            self.kill_daemon: 1,
            self.flip_driver: 8 if self.driver_broken_at else 1,
            self.flip_node: 16 if self.node_broken_at else 1,
            self.make_noise: 5,
        }
        if harmless:
            weights = dict.fromkeys([self.kill_worker, self.kill_daemon, self.make_noise], 1)
        (action,) = self.random.choices(list(weights), weights.values())
        self.actions[action.__name__] += 1
        action()
        faults = [subject.fault for subject in self.subjects]
        self.recent.append(f"{time.time() % 60:06.3f} {action.__name__} {faults}\n")
        self.observe(self.random.choice([0.05, 0.2, 0.5, 1.5]))

    def break_device(self):
        # The last card of each vendor is never broken: with all hung, the library is to blame.
        spared = (self.subjects[5], self.subjects[8])
        subject = self.random.choice([s for s in self.subjects if not s.fault and s not in spared])
        may_lock = subject.vendor == "nvidia" and self.locked_until < math.inf
        faults = DEVICE_FAULTS + ("lock",) * may_lock + ("logged",) * (subject.vendor == "nvidia")
        card, fault = subject.card, self.random.choice(faults)
        if fault == "lock":
            self.locked_until = math.inf
        if fault in ("unlist", "unplug"):
            getattr(card, fault)()
        elif fault == "logged":
            self.host.log(f"NVRM: Xid (PCI:{card.id[:-2]}): 48, An uncorrectable double bit error")
        elif fault == "cordon":
            marks.write(self.host.state_dir, self.mark("cordon", card))
        elif fault == "unfit":
            card.set(field230=1, unavailable="broken")
        else:
            card.fail(15 if fault == "lost" else fault)
        subject.fault, subject.broken_at, subject.trusted = fault, time.monotonic(), set()

    def repair_device(self, subject=None):
        subject = subject or self.random.choice([s for s in self.subjects if s.fault])
        subject.card.repair().set(field230=0, unavailable=None).plug()
        if subject.fault == "lock":
            self.locked_until = time.monotonic()
        elif subject.fault == "logged":
            marks.write(self.host.state_dir, self.mark("clear", subject.card))
        elif subject.fault == "cordon":
            marks.path_of(self.host.state_dir, self.mark("cordon", subject.card)).unlink()
        subject.fault = subject.broken_at = None
        subject.repaired_at = time.monotonic()

    def mark(self, action, card):
        return Mark(action, str(self.actions.total()), card.id, card.uuid)

    def set_check(self, status):
        self.host.write("status", status)

    def flip_node(self):
        self.node_broken_at = None if self.node_broken_at else time.monotonic()
        self.set_check(2 if self.node_broken_at else 0)
        for subject in self.subjects:
            subject.trusted, subject.repaired_at = set(), time.monotonic()

    def make_noise(self):
        """None of this may cost a device."""
        card = self.random.choice(self.subjects[:6]).card
        xid = f"NVRM: Xid (PCI:{card.id[:-2]}):"
        self.host.log(*[f"{xid} 13, pid=7, name=python, Graphics Exception"] * 500)
        self.host.log(f"{xid} 79, GPU has fallen off the bus.", priority=12)
        card.announce(self.random.choice([31, 63]))
        self.random.choice([self.network.up, self.network.down])()
        # A check that warns, and one that cannot tell once its last failure has been lifted.
        if any(subject.trusted for subject in self.subjects):
            self.set_check(self.random.choice([0, 1, 3]))

    def kill_worker(self):
        if workers := self.daemon.workers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.random.choice(workers), signal.SIGKILL)
        # The proof of a hang dies with the worker, so the deadline starts again.
        for subject in self.subjects:
            if subject.fault in ("hang", "lock"):
                subject.broken_at = time.monotonic()

    def kill_daemon(self):
        self.daemon.stop(signal.SIGKILL)
        self.start()

    def flip_driver(self):
        self.host.nvml.fail(None if self.driver_broken_at else self.random.choice([9, 18]))
        self.driver_broken_at = None if self.driver_broken_at else time.monotonic()
        for subject in self.subjects[:6]:
            subject.trusted, subject.repaired_at = set(), time.monotonic()

    def observe(self, seconds):
        until = time.monotonic() + seconds
        while time.monotonic() < until:
            for subject in self.subjects:
                subject.card.values["power_mw"] = len(self.superseded_at) + 1
            self.host.nvml.save()
            self.host.mxsml.save()
            self.superseded_at.append(asked_at := time.monotonic())
            self.check(self.daemon.view(), asked_at)
            time.sleep(0.03)

    def delay(self, subject, since):
        behind_lock = subject.vendor == "nvidia" and self.locked_until > since - LOCK_DELAY
        return LOCK_DELAY * behind_lock

    def check(self, view, asked_at):
        self.views += 1
        context = f"seed {SEED}\n{''.join(self.recent)}{view}\n{self.daemon.log[-4000:]}"
        assert view.capacity["GPU"] == len(self.subjects), context
        in_map = {s.card.uuid for s in self.subjects if view[s.card]["allocatable"]}
        offers = {"the map": in_map} | {who: a.offers() for who, a in self.adapters.items()}
        for subject in self.subjects:
            for who, offered in offers.items():
                self.judge(subject, who, subject.card.uuid in offered, asked_at, context)
            device = view[subject.card]
            watts = device["readings"]["power_watts"]
            if watts is not None and (serial := round(watts * 1000)) < len(self.superseded_at):
                assert asked_at - self.superseded_at[serial] <= MAX_AGE, f"stale\n{context}"

    def judge(self, subject, who, is_offered, asked_at, context):
        adapter = self.adapters.get(who, Adapter(None, 0))
        bound = BOUND + adapter.delay
        driver = subject.vendor == "nvidia" and self.driver_broken_at
        since = filter(None, (subject.broken_at, driver, self.node_broken_at))
        if broken_at := min(since, default=None):
            if is_offered:
                late = asked_at - broken_at - self.delay(subject, broken_at)
                self.slowest[who] = max(self.slowest[who], late)
                assert late <= bound, f"{who} offers {subject.card.id}, which is dead\n{context}"
        elif who in subject.trusted:
            assert is_offered, f"{who} has lost {subject.card.id}, which is good\n{context}"
        elif is_offered and not adapter.drains_whole_node:
            # A fault that was repaired just now may yet be reported.
            repaired_at = subject.repaired_at
            if asked_at > repaired_at + bound + self.delay(subject, repaired_at):
                subject.trusted.add(who)

    def heal(self):
        """Repair everything, and wait until the map is sure to stay whole."""
        for subject in self.subjects:
            self.repair_device(subject)
        if self.driver_broken_at:
            self.flip_driver()
        if self.node_broken_at:
            self.flip_node()
        self.observe(BOUND - SLACK)
        self.daemon.until(lambda view: view.gpus == (9, 9))

    def run(self, steps=STEPS):
        for _ in range(steps):
            self.step()
        self.heal()
        self.report()

    def report(self):
        slowest = ", ".join(f"{seconds:.2f}s by {who}" for who, seconds in self.slowest.items())
        print(
            f"\n{dict(self.actions)}; {self.views} views checked; a broken device was offered "
            f"for at most {slowest}; the map is allowed {BOUND:g}s"
        )
