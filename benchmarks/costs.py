"""What running costs the host and its driver."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from statistics import median

from hosts import busy_node, stir
from rig.host import Host
from rig.programs import output
from subjects import NAMES, NODETALLY, Row, started, timed

ROUNDS = 5
# Long enough for everything that is in rotation to have its turn.
POLLS = 60


def driver(host: Host) -> Iterator[Row]:
    for state in ("busy", "idle"):
        found = {name: _use_of_driver(name, host) for name in NAMES[:2]}
        for title in found["nodetally"]:
            yield title.format(state), {name: figures[title] for name, figures in found.items()}
        for gpu in host.nvml.listed:
            gpu.set(processes=None, used=0, load=0)
    for gpu in host.nvml.listed:
        gpu.set(capability_major=8)
    title = "Driver calls for each GPU and poll, {}"
    yield (
        title.format("idle, before Hopper"),
        {n: _use_of_driver(n, host)[title] for n in NAMES[:2]},
    )


def _use_of_driver(name: str, host: Host) -> dict[str, float]:
    library, gpus = host.nvml, len(host.nvml.listed)
    with started(name, host, 0.25):
        time.sleep(1)
        library.log.unlink()
        library.set(counted=1)
        time.sleep(POLLS / 4)
        library.set(counted=0)
    calls = Counter(function for _, function in library.calls("call"))
    # Both programs ask a GPU for its load once in each poll.
    reads = calls["nvmlDeviceGetUtilizationRates"]
    held, fields = (sum(int(n) for _, n in library.calls(what)) for what in ("held", "fields"))
    return {
        "Driver calls for each GPU and poll, {}": calls.total() / reads,
        "Field values in those calls, {}": fields / reads,
        "Time in the driver's lock for each poll, {}, ms": held / reads * gpus / 1000,
    }


def scraping(host: Host) -> Iterator[Row]:
    """The programs take turns within each round, so that the machine's moods hit all alike."""
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for name in NAMES * ROUNDS:
        with started(name, host) as subject:
            figures = {"Start to first good scrape, ms": 1000 * subject.start_seconds}
            figures["CPU per scrape, repeated, ms"] = subject.load("/metrics", 1)[1]
            figures["Series"] = subject.series()
            figures["Resident memory, MiB"] = subject.resident_mib()
            rate, _, slow = subject.load("/v1/resources" if name == "nodetally" else "/metrics", 32)
            figures["Requests a second at 32 connections"], figures["Their p99, ms"] = rate, slow
            if name == "nodetally":
                figures["`nodetally check`, ms"] = timed(
                    lambda: output(NODETALLY, "check", env=subject.env)
                )
        for title, value in figures.items():
            found[title][name].append(value)
    for title, values in found.items():
        yield title, {name: median(samples) for name, samples in values.items()}


def first_scrape(host: Host) -> Iterator[Row]:
    costs = defaultdict(list)
    with contextlib.ExitStack() as stack:
        subjects = {name: stack.enter_context(started(name, host, 0.5)) for name in NAMES}
        for turn in range(21):
            stir(host, turn)
            time.sleep(0.61)
            for name, subject in subjects.items():
                pids = subject.pids()
                before = subject.cpu_seconds(pids)
                subject.get()
                # A running thread's time is booked only as it stops.
                time.sleep(0.005)
                costs[name].append(1000 * (subject.cpu_seconds(pids) - before))
    yield "CPU for the first scrape after a poll, ms", {n: median(c) for n, c in costs.items()}


def minute(host: Host) -> Iterator[Row]:
    # With calls that cost nothing, a program's own overhead is plainest.
    free = busy_node(host.folder / "free", call_microseconds=0)
    cases = {"1 s interval": (host, 1), "5 s interval": (host, 5)}
    cases["5 s interval, with calls that cost nothing"] = (free, 5)
    with contextlib.ExitStack() as stack:
        subjects = {
            (name, title): stack.enter_context(started(name, *case))
            for name in NAMES
            for title, case in cases.items()
        }
        time.sleep(3)
        before = {key: subject.cpu_seconds() for key, subject in subjects.items()}
        for turn in range(4):
            for each in (host, free):
                stir(each, turn)
            for subject in subjects.values():
                subject.get()
            time.sleep(15)
        spent = {key: 1000 * (s.cpu_seconds() - before[key]) for key, s in subjects.items()}
    for title in cases:
        yield f"CPU per minute at a {title}, ms", {name: spent[name, title] for name in NAMES}
