"""Slow cards, on the real engine with a manual clock. Each signal stands beside its look-alikes."""

import asyncio

import pytest

from nodetally.facts.marks import Mark, Marks
from nodetally.facts.vendors import Answer, VendorReport
from nodetally.outputs.history import select
from nodetally_probes.api import (
    Condition,
    DeviceReport,
    Finding,
    Identity,
    Listing,
    ProbeState,
    Process,
)
from rig.engine import Bench

# The values of sound H100s are those of recordings, idle and under load.
BUSY = dict(clock=1980, load=1, power=630, limit=700, why=(), heat=60, job=None)
IDLE = BUSY | dict(clock=345, load=0, power=70, why=("idle",), heat=30)
BRAKED = IDLE | dict(clock=86, why=("hardware_slowdown", "power_brake"))
HARD_WORK = BUSY | dict(clock=1350, power=695, why=("power_cap",))
CAPPED = BUSY | dict(clock=1200, power=349, limit=350, why=("power_cap",))
LOCKED = BUSY | dict(clock=1200, power=400, why=("application_clocks",))
HOT = BUSY | dict(clock=900, power=400, why=("software_thermal",), heat=89)


class Rack:
    """Four H100s, polled every 20 seconds."""

    def __init__(self, folder, **settings):
        self.bench = Bench(folder, interval=20, **settings)

    async def run(self, minutes, first, others=BUSY, count=4):
        for _ in range(round(minutes * 3)):
            await self.bench.clock.advance(20)
            now, slots = self.bench.clock.now(), tuple(map(str, range(count)))
            states = [first, *[others] * (count - 1)]
            answers = tuple(Answer(report(n, **state), now) for n, state in enumerate(states))
            self.bench.nvidia.publish(VendorReport(ProbeState.OK, "", Listing(slots), answers, now))
        return self.bench.codes

    @property
    def card(self):
        return self.bench.node.devices[0]

    @property
    def entries(self):
        events = self.bench.store.events()
        return [e for e in events if e.kind == "slowdown" and e.subject == self.card.id]


def report(number, clock, load, power, limit, why, heat, job):
    readings = dict(
        clock_hertz=clock * 10**6,
        clock_max_hertz=1980 * 10**6,
        utilization_ratio=load,
        power_watts=power,
        power_limit_watts=limit,
        power_limit_default_watts=700,
        temperature_celsius=heat,
    )
    return DeviceReport(
        Identity(f"GPU-{number + 1}", f"0000:{0x18 + number:x}:00.0", "H100", number),
        readings,
        (Condition(Finding.POWER_BRAKE),) if "power_brake" in (why or ()) else (),
        throttle_reasons=why,
        processes=(Process(7, user="ada", workload_kind="slurm", workload=job),) if job else (),
    )


def story(test):
    def run(tmp_path):
        asyncio.run(test(lambda **settings: Rack(tmp_path, **settings)))

    return run


# The first card, the others, and what comes of that: a code, words of its message, and an entry.
CASES = {
    "the brake, idle": (BRAKED, IDLE, "crippled", "power brake is on: 86 of 1980 MHz", True),
    "the brake on all": (BRAKED, BRAKED, "crippled", "power brake", True),
    "heat, busy": (HOT, BUSY, "crippled", "too hot", True),
    "heat, above half": (HOT | dict(clock=1400), BUSY, "slow", "too hot: 1400 MHz", True),
    "a lower limit": (
        CAPPED,
        BUSY,
        "slow",
        "350 W, not 700 W: 1200 MHz, where a peer has 1980",
        True,
    ),
    "locked clocks": (LOCKED, BUSY, "slow", "locked", True),
    "no cause, beside peers": (LOCKED | dict(why=()), BUSY, "slow", "no cause", True),
    "no cause, alone": (LOCKED | dict(clock=700, why=()), IDLE, "slow", "700 of 1980", True),
    "a cap with no draw": (HARD_WORK | dict(clock=345, power=120), IDLE, "slow", "no cause", True),
    "a lower limit, beside idle peers": (CAPPED, IDLE, None, "", True),
    "idle": (IDLE, BUSY, None, "", False),
    "idle, and cool with the heat bit": (
        IDLE | dict(why=("software_thermal",)),
        IDLE,
        None,
        "",
        False,
    ),
    "hard work beside light work": (HARD_WORK, BUSY, None, "", False),
    "hard work at half": (HARD_WORK | dict(clock=900), BUSY, None, "", False),
    "hard work in bursts": (HARD_WORK | dict(power=480), BUSY, None, "", False),
    "all capped alike": (CAPPED | dict(clock=900), CAPPED, None, "", False),
    "all locked alike": (LOCKED | dict(clock=900), LOCKED | dict(clock=900), None, "", False),
    "a lower limit that is not reached": (BUSY | dict(limit=500, power=300), BUSY, None, "", False),
    "a lower limit, at full speed": (CAPPED | dict(clock=1980), BUSY, None, "", False),
    "a tenth slower": (BUSY | dict(clock=1785, power=500), BUSY, None, "", False),
    "reasons that cannot be read": (LOCKED | dict(clock=700, why=None), BUSY, None, "", False),
}


@pytest.mark.parametrize("name", CASES)
def test_a_state_is_judged_once_it_has_lasted(tmp_path, name):
    first, others, code, words, is_recorded = CASES[name]

    async def run():
        rack = Rack(tmp_path)
        assert not {"crippled", "slow"} & {*await rack.run(9, first, others)}
        assert rack.entries == []
        found = {"crippled", "slow"} & {*await rack.run(2, first, others)}
        assert (found, rack.card.allocatable) == ({code} - {None}, code != "crippled")
        assert words in " ".join(reason.message for reason in rack.card.reasons)
        assert len(rack.entries) == is_recorded

    asyncio.run(run())


@story
async def test_a_crippled_card_returns_by_itself_and_is_no_repeat_offender(start):
    rack = start()
    for _ in range(3):
        await rack.run(11, BRAKED)
        assert (rack.card.verdict, rack.card.own_fault) == ("faulty", False)
        await rack.run(5, IDLE)
        # One stray sample does not start the wait anew.
        await rack.run(1 / 3, BRAKED)
        assert await rack.run(4, IDLE) == ["crippled"]
        assert await rack.run(3, IDLE) == []

    assert (rack.card.recent_faults, len(rack.entries)) == (0, 3)


@story
async def test_most_of_the_time_counts_and_now_and_then_does_not(start):
    rack = start()
    for _ in range(20):
        await rack.run(2 / 3, BRAKED)
        assert await rack.run(1, BUSY) == []
    for _ in range(4):
        await rack.run(2 / 3, BUSY)
        codes = await rack.run(3, BRAKED)

    assert codes == ["crippled", "power_brake"]


@story
async def test_one_sample_of_a_slowdown_bit_raises_nothing_and_two_degrade(start):
    rack = start()

    assert [await rack.run(1 / 3, state) for state in (BRAKED, BUSY, BRAKED, BRAKED, BUSY)] == [
        *([], [], []),
        ["power_brake"],
        [],
    ]


@story
async def test_a_restart_and_a_time_unwatched_end_nothing_and_clear_does(start):
    await start().run(11, BRAKED)

    rack = start()
    await rack.run(1, IDLE)
    await rack.bench.clock.advance(3600)
    assert await rack.run(1, IDLE) == ["crippled"]

    rack.bench.extra.publish(Marks((Mark("clear", "token", rack.card.id),)))
    assert await rack.run(2, IDLE) == []


@story
async def test_a_slow_card_that_idles_stays_slow_unless_its_limit_is_back(start):
    rack = start()
    await rack.run(11, LOCKED)
    assert await rack.run(30, IDLE) == ["slow"]
    assert await rack.run(30, LOCKED, others=IDLE) == ["slow"]
    assert await rack.run(11, BUSY) == []

    await rack.run(11, CAPPED)
    assert await rack.run(30, IDLE | dict(limit=350)) == ["slow"]
    assert await rack.run(11, IDLE) == []


@story
async def test_policy_softens_crippled(start):
    rack = start(policy={"crippled": "degraded"})

    assert ("crippled" in await rack.run(11, BRAKED), rack.card.allocatable) == (True, True)


@story
async def test_three_hours_at_a_cap_are_one_entry_with_every_job(start):
    rack = start()
    await rack.run(5, BUSY | dict(job="40"))
    began = rack.bench.clock.wall()
    for job in range(100, 136):
        await rack.run(4, CAPPED | dict(job=str(job)), CAPPED)
        await rack.run(1, IDLE | dict(limit=350), CAPPED)
    (open_entry,) = rack.entries
    assert "for at least 2 h" in open_entry.message
    await rack.run(11, BUSY | dict(job="41"))

    (entry,) = rack.entries
    assert entry.message.startswith("Throttled for 2 h 58 min: its power limit is 350 W, not 700 W")
    assert (entry.time[11:16], entry.codes) == (f"{began:%H}:{began.minute + 1}", ("power_limit",))
    assert [job.id for job in entry.workloads] == [str(job) for job in range(100, 136)]
    events, now = rack.bench.store.events(), rack.bench.clock.wall()
    assert select(events, None, None, "1h", now, job="135") == [entry]
    assert entry not in select(events, None, None, None, now, job="41")
    limits = [e.message for e in events if e.state == "power_limit_changed" and e.uuid == "GPU-1"]
    assert limits[0] == "Its power limit was 700 W, and is now 350 W"
    assert (len(limits), rack.card.throttled_seconds) == (2, {"power_cap": 36 * 4 * 60})
    assert [event.time for event in events] == sorted(event.time for event in events)


@story
async def test_a_card_alone_is_held_to_the_limit_that_it_was_shipped_with(start):
    rack = start()

    assert (await rack.run(11, CAPPED, count=1), len(rack.entries)) == ([], 1)


@story
async def test_more_jobs_than_an_entry_holds_go_into_the_next(start):
    rack = start()
    for job in range(200):
        await rack.run(1 / 3, CAPPED | dict(job=str(job)))

    assert [job.id for entry in rack.entries for job in entry.workloads] == [*map(str, range(200))]
    assert len(rack.entries) == 2
