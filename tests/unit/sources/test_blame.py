"""The blame for a hang or a crash, as stories with times of the test's choosing.

Each step is `TIME EVENT [SLOT] [> WHAT HOLDS THEN]`. What holds is the library's state if it has
one, and else a letter for each of the three slots: `.` is clear, `?` a suspect and `X` convicted.
`deadline` is 5 s, and `grace` 60 s.
"""

import pytest

from nodetally.settings import Settings
from nodetally.sources.workers.backoff import Backoff
from nodetally.sources.workers.blame import Blame, Outage
from nodetally_probes.api import Condition, Finding, ProbeState

SLOTS = ("a", "b", "c")
SILENCE, CRASH = Condition(Finding.TIMED_OUT), Condition(Finding.CRASHED)
EVENTS = {
    "passes": lambda blame, slot, now: None,
    "answers": lambda blame, slot, now: blame.answered(slot, now),
    "hangs": lambda blame, slot, now: blame.failed(slot, SILENCE, now, others_answer=True),
    "blocks": lambda blame, slot, now: blame.failed(slot, SILENCE, now, others_answer=False),
    "crashes": lambda blame, slot, now: blame.failed(slot, CRASH, now, others_answer=False),
    "hangs-alone": lambda blame, slot, now: blame.tried(slot, SILENCE, now),
    "crashes-alone": lambda blame, slot, now: blame.tried(slot, CRASH, now),
    "still-hangs": lambda blame, slot, now: blame.still_fails(slot, now),
    "no-trial": lambda blame, slot, now: blame.tried(slot, None, now),
    "library-hangs": lambda blame, _, now: blame.library_hung(
        Outage(ProbeState.TIMED_OUT, ""), now
    ),
    "lists": lambda blame, slot, now: blame.listed(SLOTS),
    "poll-ends": lambda blame, slot, now: blame.polled(),
    "returns": lambda blame, slot, now: blame.returned(),
    "worker-lost": lambda blame, slot, now: blame.interrupted(now),
    "renumbered": lambda blame, slot, now: blame.forget_slots(),
}
STORIES = {
    "a stall that ends": "5 hangs a > ?.. | 6 answers b | 8 answers a > ...",
    "a hang is convicted by a trial after grace, and the next answer": """
        5 hangs a | 6 answers b | 30 hangs-alone a | 31 answers b > ?..
        | 66 hangs-alone a > ?.. | 67 answers c > X.. | 300 answers a > ...""",
    "time alone convicts no device": "5 hangs a | 6 answers b | 900 answers b > ?..",
    "nor does a trial that could not be held": """
        5 hangs a | 6 answers b | 70 no-trial a | 71 answers b > ?..""",
    "a crash needs no grace": """
        1 crashes b > .?. | 2 answers a | 3 crashes-alone b | 3 answers c > .X.""",
    "a call that cannot be ended stands in for the trial": """
        5 hangs a | 6 answers b | 65 still-hangs a | 65 answers b > ?..
        | 66 still-hangs a | 67 answers b > X..""",
    "a crash that does not recur": "1 crashes b | 2 answers a | 3 answers b > ...",
    "a wrong suspect is cleared and the right one convicted": """
        5 blocks b | 11 blocks a > ??. | 12 answers c | 13 answers b > ?..
        | 72 hangs-alone a | 73 answers b > X..""",
    "a stall of all for 40 s blames nobody": """
        5 blocks a | 11 blocks b | 17 blocks c > ??? | 23 hangs-alone a | 39 passes > ???
        | 41 answers a | 42 answers b | 43 answers c > ... | 900 passes > ...""",
    "a stall of all past grace is the library's, and no card's even as it ends": """
        5 blocks a | 11 blocks b | 17 blocks c | 64 passes > ??? | 65 passes > timed_out
        | 90 hangs-alone a | 100 answers b > ?.? | 101 hangs-alone a | 102 answers b > ?.?""",
    "a hang that keeps the library from opening is the library's": """
        5 blocks a | 64 passes > ?.. | 65 passes > timed_out""",
    "a library that hangs": "5 library-hangs > silent | 64 passes > silent | 65 passes > timed_out",
    "a library that comes back": """
        5 library-hangs | 20 lists > ... | 20 answers a | 70 library-hangs > silent""",
    "a library with no device awake comes back too": """
        5 library-hangs | 20 lists | 20 poll-ends | 900 passes > ...""",
    "a list is no answer": "5 library-hangs | 20 lists | 25 blocks a | 65 passes > timed_out",
    "a trial during a stall of all does not count": """
        5 hangs a | 6 answers b | 63 library-hangs | 67 hangs-alone a | 80 answers b > ?..""",
    "nor does one that a stall follows": """
        5 hangs a | 6 answers b | 67 hangs-alone a | 68 blocks b | 75 answers c > ??.""",
    "a conviction outlasts a stall": """
        5 hangs a | 6 answers b | 66 hangs-alone a | 67 answers b | 80 library-hangs > silent
        | 90 answers b > X..""",
    "the time without a worker is not the library's": """
        5 library-hangs | 50 worker-lost | 100 passes > silent | 110 passes > timed_out""",
    "nor is the time that it takes to ask again": """
        5 blocks a | 7 returns | 100 passes > ?.. | 101 answers b | 102 answers a > ...""",
    "nor a slow start after a crash": "1 crashes a | 100 passes > ?..",
    "but calls that are late again and again are": """
        5 library-hangs | 7 returns | 70 passes > silent | 75 library-hangs > timed_out""",
    "a lost worker does not end the library's fault": """
        5 library-hangs | 65 passes | 70 worker-lost > timed_out | 75 returns > timed_out
        | 76 answers a > ...""",
    "a library that crashes on every device": """
        1 crashes a | 2 crashes b | 3 crashes c | 4 crashes-alone a | 5 crashes-alone b > ???
        | 6 crashes-alone c > crashed""",
    "a trial that ends after a renumbering": """
        1 crashes a | 2 answers b | 3 renumbered | 4 crashes-alone a | 5 answers b > ...""",
}
WITHOUT_GRACE = {
    "the first trial convicts": "5 hangs a | 5 answers b | 5 hangs-alone a | 6 answers b > X..",
    "a library that hangs is at fault at once": "5 library-hangs > timed_out",
    "but it gets time to pass two hung devices": """
        5 blocks a | 11 blocks b > ??. | 12 answers c | 900 passes > ??.""",
}


def told(story, **settings):
    blame = Blame(Settings.model_validate(settings))
    blame.listed(SLOTS)
    for step in story.split("|"):
        happening, _, expected = step.partition(">")
        time, event, slot, *_ = *happening.split(), None
        EVENTS[event](blame, slot, now := float(time))
        blame.review(now)
        if expected:
            suspects = map(blame.suspects.get, SLOTS)
            letters = "".join("." if not s else "X" if s.is_convicted else "?" for s in suspects)
            outage = blame.outage
            assert (outage.state if outage else letters) == expected.strip(), step
    return blame


@pytest.mark.parametrize("name", STORIES)
def test_blame(name):
    told(STORIES[name])


@pytest.mark.parametrize("name", WITHOUT_GRACE)
def test_blame_with_no_grace(name):
    told(WITHOUT_GRACE[name], grace=0)


def test_a_suspect_is_tried_in_each_interval_and_a_convict_ever_more_rarely():
    blame, waits = told("5 hangs a | 6 answers b"), []
    for now in (10, 20, 70, 100, 200, 300):
        blame.tried("a", SILENCE, now)
        blame.answered("b", now)
        waits.append(blame.suspects["a"].trials.due_at - now)

    assert waits == [5, 5, 5, 10, 20, 40]


def test_a_gpu_that_could_not_be_tried_is_tried_as_soon_as_its_call_returns():
    blame = told("5 hangs a | 6 answers b | 70 still-hangs a | 71 answers b | 75 still-hangs a")

    assert blame.suspects["a"].trials.due_at <= 75


def test_a_gpu_that_passes_each_trial_and_crashes_again_waits_ever_longer():
    blame, now, waits = told("0 answers b"), 0, []
    for calm in (1, 1, 1, 1, 900):
        blame.failed("a", CRASH, now := now + calm, others_answer=False)
        waits.append(max(blame.suspects["a"].trials.due_at - now, 0))
        blame.answered("a", now := now + waits[-1])

    assert waits == [0, 4, 5, 14, 0]


def test_a_wait_doubles_from_one_interval_up_to_sixty():
    backoff = Backoff(5)

    assert [backoff.failed(0) for _ in range(8)] == [5, 10, 20, 40, 80, 160, 300, 300]
