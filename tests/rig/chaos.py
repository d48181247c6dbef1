"""Random faults and repairs under a running daemon, with the promises checked all along.

The short form adds slack to each time limit, for a shared machine. `make chaos` adds none.
"""

import contextlib
import errno
import json
import math
import os
import random
import resource
import signal
import time
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from nodetally.facts.marks import Mark
from nodetally.state import marks
from rig.daemon import eventually
from rig.libc import Libc
from rig.ports import Port
from rig.programs import free_port

STEPS = int(os.environ.get("CHAOS_STEPS", "40"))
SEED = int(os.environ.get("CHAOS_SEED", "1"))
SLACK = 0 if "CHAOS_STEPS" in os.environ else 5
INTERVAL, DEADLINE = 0.2, 1.0
# Harmless trouble lasts up to `HARMLESS`, so it passes a deadline and never `grace`.
HARMLESS, GRACE = 2 * DEADLINE, 6 * DEADLINE + SLACK
# A suspect is convicted by a trial after `grace`. The trials of up to four are held in turn.
CONVICTION = GRACE + 4 * (DEADLINE + 1)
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
    # Until when harmless trouble has kept it from being read.
    unread_until: float = -math.inf
    # Whether it may be faulty: it is broken, or has not been seen to be well since.
    may_be_faulty: bool = False

    def excuse(self, until):
        """It need not be offered meanwhile, and still must not be faulty."""
        self.unread_until = until
        self.trusted.discard("the map")


class Chaos:
    """A test may add to `adapters`, by name."""

    def __init__(self, host, serve):
        self.adapters, self.port = {}, free_port()
        self.host, self.serve, self.random = host, serve, random.Random(SEED)
        self.subjects = [Subject(card, "nvidia") for card in host.add_nvidia(6)]
        self.subjects += [Subject(card, "metax") for card in host.add_metax(3)]
        host.nvml.set(lock_us=100)
        host.log("Linux version 6.8.0")
        self.libc = Libc(host)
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
        command = ["/bin/sh", f"{self.host.root}/check"]
        config.write_text(f"[checks.site]\ncommand = {json.dumps(command)}\ninterval = {INTERVAL}")
        times = {"interval": INTERVAL, "deadline": DEADLINE, "max_age": MAX_AGE, "grace": GRACE}
        # Opening the library may then take longer than `init_deadline`, as on a large host.
        times["init_deadline"] = DEADLINE
        env = {"NODETALLY_CONFIG": str(config), **self.libc.env}
        self.daemon = self.serve(env=env, listen=f"127.0.0.1:{self.port}", **times)
        self.daemon.settled()
        self.started_at = time.monotonic()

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
        troubles = [self.stall_all, self.stall_one, self.stop_workers, self.kill_workers]
        troubles += [self.run_short, self.open_slowly, self.break_check]
        if harmless:
            weights = dict.fromkeys([self.kill_worker, self.kill_daemon, self.make_noise], 1)
        weights |= dict.fromkeys(troubles, 1 if harmless else 0.5)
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
        subject.may_be_faulty = True
        if fault in ("crash", "unlist", "unplug"):
            self.restart_deadlines()

    def repair_device(self, subject=None):
        subject = subject or self.random.choice([s for s in self.subjects if s.fault])
        subject.card.repair().set(field230=0, unavailable=None).plug()
        if subject.fault in ("unlist", "unplug"):
            self.restart_deadlines()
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
        self.host.write("check", f"exit {status}")

    def flip_node(self):
        self.node_broken_at = None if self.node_broken_at else time.monotonic()
        self.set_check(2 if self.node_broken_at else 0)
        for subject in self.subjects:
            subject.trusted, subject.repaired_at = set(), time.monotonic()
            subject.may_be_faulty = True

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

    @contextlib.contextmanager
    def trouble(self, subjects=None):
        """Harmless trouble may keep these cards from being read, but must make none faulty."""
        subjects = subjects or self.subjects
        for subject in subjects:
            subject.excuse(math.inf)
        yield self.random.uniform(0.6, 1) * HARMLESS
        for subject in subjects:
            subject.unread_until = time.monotonic()
        # Troubles that followed each other with no answer between would be one long silence.
        self.observe(DEADLINE)
        polls = self.daemon.view().probes["nvidia"]["polls"]
        self.observe_until(lambda view: view.probes["nvidia"]["polls"] > polls)

    def stall_all(self):
        scopes = (self.host.nvml, self.host.mxsml)
        before = [scope.values.get("fault") for scope in scopes]
        with self.trouble() as seconds:
            for scope, fault in zip(scopes, before, strict=True):
                scope.fail(fault or "hang")
            self.observe(seconds)
            for scope, fault in zip(scopes, before, strict=True):
                scope.fail(fault)

    def stall_one(self):
        subject = self.random.choice([s for s in self.subjects if not s.fault])
        with self.trouble([subject]) as seconds:
            subject.card.fail("hang")
            self.observe(seconds)
            subject.card.repair()

    def stop_workers(self):
        with self.trouble() as seconds:
            for _ in range(2):
                self.daemon.signal_workers(signal.SIGSTOP)
                self.observe(seconds / 2)
            self.daemon.signal_workers(signal.SIGCONT)

    def kill_workers(self):
        with self.trouble() as seconds:
            for _ in range(20):
                self.daemon.signal_workers(self.random.choice([signal.SIGKILL, signal.SIGTERM]))
                self.observe(seconds / 20)

    def run_short(self):
        """Of processes, threads or descriptors, just as new workers are needed."""
        shortages = [{"fork_errno": errno.EAGAIN}, {"worker_threads": 2, "daemon_threads": 1}, {}]
        shortage, pid = self.random.choice(shortages), self.daemon.process.pid
        limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
        with self.trouble() as seconds:
            self.libc.set(**shortage)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits if shortage else (3, limits[1]))
            self.daemon.signal_workers(signal.SIGKILL)
            self.observe(seconds)
            resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
            self.libc.set(**dict.fromkeys(shortage, 0))

    def open_slowly(self):
        with self.trouble() as seconds:
            self.host.nvml.set(init_us=int(seconds * 1e6))
            self.daemon.signal_workers(signal.SIGKILL)
            self.observe(seconds)
            self.host.nvml.set(init_us=None)

    def break_check(self):
        """The script goes, or is saved on Windows. What the check last said stands meanwhile."""
        script = (file := self.host.root / "check").read_text()
        self.observe(2 * INTERVAL)
        if self.random.choice([True, False]):
            file.unlink()
        else:
            self.host.write("check", "if true; then\r\n  exit 0\r\nfi\r")
        self.observe(HARMLESS / 2)
        self.host.write("check", script.strip())
        if self.node_broken_at and time.monotonic() < self.node_broken_at + BOUND:
            self.node_broken_at = time.monotonic()

    def kill_worker(self):
        if workers := self.daemon.workers():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.random.choice(workers), signal.SIGKILL)
        self.restart_deadlines()

    def restart_deadlines(self):
        """The time for which a call has hung is lost with its worker."""
        if self.locked_until == math.inf:
            # The next worker blocks on that lock again, and the other GPUs wait as long again.
            for subject in self.subjects[:6]:
                subject.excuse(time.monotonic() + LOCK_DELAY)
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
            subject.may_be_faulty = True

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

    def observe_until(self, condition):
        eventually(lambda: self.observe(0.05) or condition(self.daemon.view()))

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
            if "the map" in subject.trusted:
                subject.may_be_faulty = False
            is_wronged = device["verdict"] == "faulty" and not subject.may_be_faulty
            assert not is_wronged, f"{subject.card.id} is called faulty, and is good\n{context}"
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
                broken_at = max(broken_at, min(subject.unread_until + DEADLINE, asked_at))
                if who in self.adapters:
                    # An adapter hears nothing from a daemon that is down, and changes nothing.
                    broken_at = max(broken_at, self.started_at)
                late = asked_at - broken_at - self.delay(subject, broken_at)
                # A scheduler changes nothing for a suspect, and so waits for its conviction.
                # A card that has left the list can be taken for a suspect beside it.
                suspected = {s.fault for s in self.subjects} & {"hang", "lock", "crash"}
                if who in self.adapters and suspected and subject.fault in (*suspected, "unlist"):
                    late -= CONVICTION
                self.slowest[who] = max(self.slowest[who], late)
                assert late <= bound, f"{who} offers {subject.card.id}, which is dead\n{context}"
        elif who in subject.trusted:
            assert is_offered, f"{who} has lost {subject.card.id}, which is good\n{context}"
        elif is_offered and not adapter.drains_whole_node:
            # A fault that was repaired just now may yet be reported.
            repaired_at = max(subject.repaired_at, subject.unread_until)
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

    def run(self, steps=STEPS, harmless=False):
        for _ in range(steps):
            self.step(harmless)
        self.heal()
        self.report()

    def report(self):
        slowest = ", ".join(f"{seconds:.2f}s by {who}" for who, seconds in self.slowest.items())
        print(
            f"\n{dict(self.actions)}; {self.views} views checked; a broken device was offered "
            f"for at most {slowest}; the map is allowed {BOUND:g}s"
        )
