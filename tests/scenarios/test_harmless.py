"""Trouble that passes, or that is our own, must never make a healthy node faulty."""

import contextlib
import errno
import os
import resource
import signal
import time

import pytest

from rig.daemon import eventually, exists, never_faulty
from rig.libc import Libc

INIT = "nvmlInitWithFlags"
# No test waits this long, so anything that is found faulty was found so without `grace`.
LONG = "1h"


@pytest.fixture
def gpus(host):
    return host.add_nvidia(8)


@pytest.fixture
def hook(host, cli):
    """The exit status of a Slurm hook for a job on the first GPU."""
    job = {
        "SLURM_JOB_GPUS": "0",
        "SLURM_JOB_ID": "1",
        "SLURM_CONF": str(host.folder / "slurm.conf"),
    }
    return lambda name, **settings: cli("slurm", name, env=job, **settings).exit_code


def comes_to(daemon, verdict):
    return daemon.until(lambda view: view.verdict == verdict, never_faulty)


def ends_with_nobody_charged(daemon):
    view = comes_to(daemon, "fine")
    assert (view.gpus, {device["recent_faults"] for device in view.devices}) == ((8, 8), {0})
    assert not daemon.has_convicted()


def warns_of(daemon, words):
    def warned(view):
        return view.verdict == "unknown" and any(words in w for w in view.data["warnings"])

    return daemon.until(warned, never_faulty)


@pytest.mark.parametrize(
    ("fault", "calls"),
    [
        ("hang", "all"),
        ("hang", "those of devices"),
        pytest.param("lock", "all", marks=pytest.mark.long),
        pytest.param("lock", "those of devices", marks=pytest.mark.long),
    ],
)
def test_three_stalls_of_the_whole_driver_charge_no_card(
    host, serve, cli, hook, gpus, fault, calls
):
    daemon = serve(deadline="500ms", grace=LONG)
    comes_to(daemon, "fine")
    scopes = [host.nvml] if calls == "all" else gpus

    def set_fault(fault):
        for scope in scopes:
            scope.values["fault"] = fault
        host.nvml.save()

    for _ in range(3):
        set_fault(fault)
        comes_to(daemon, "unknown")
        assert (cli("check").exit_code, hook("prolog", grace="50ms")) == (3, 0)
        set_fault(None)
        ends_with_nobody_charged(daemon)


@pytest.mark.long
def test_a_stall_in_which_every_card_becomes_a_suspect_charges_none(host, serve, gpus):
    daemon = serve(deadline="300ms", grace=LONG)
    comes_to(daemon, "fine")
    for gpu in gpus:
        gpu.fail("hang")

    daemon.until(lambda v: all(v.codes(gpu) == ["timed_out"] for gpu in gpus), never_faulty, 60)
    assert (len(daemon.workers()) <= 4, "lost a worker" in daemon.log) == (True, False)
    for gpu in gpus:
        gpu.repair()

    ends_with_nobody_charged(daemon)


@pytest.mark.parametrize("fault", ["hang", "lock"])
def test_a_gpu_that_is_slow_once_is_not_offered_and_then_fine(serve, cli, gpus, fault):
    daemon, slow = serve(grace=LONG), gpus[3]
    comes_to(daemon, "fine")

    slow.fail(fault)

    view = comes_to(daemon, "unknown")
    assert (view.gpus, view.codes(slow), view[slow]["health"]) == ((7, 8), ["timed_out"], "unknown")
    assert daemon.metric("device_verdict", device=slow.id, verdict="unknown") == 1
    assert [
        cli(*words).exit_code for words in (["export", "kubernetes"], ["fit", "--count=8"])
    ] == [3, 3]
    slow.repair()
    ends_with_nobody_charged(daemon)


@pytest.mark.long
def test_a_call_that_never_returns_convicts_no_gpu_that_answers_a_new_process(serve, gpus):
    daemon = serve(deadline=1, grace=4)
    comes_to(daemon, "fine")

    gpus[3].fail("wedge")
    comes_to(daemon, "unknown")
    gpus[3].repair()

    ends_with_nobody_charged(daemon)


@pytest.mark.long
def test_workers_that_are_stopped_in_a_call_blame_no_gpu(host, serve, gpus):
    host.nvml.set(lock_us=2000)
    daemon = serve(interval="1ms", deadline="500ms", grace=0, max_age=1)
    comes_to(daemon, "fine")

    for _ in range(3):
        # One poll follows another, so the worker is nearly always inside a device's call.
        (worker,) = eventually(lambda: len(pids := daemon.workers()) == 1 and pids)
        os.kill(worker, signal.SIGSTOP)
        daemon.until(lambda view, worker=worker: not exists(worker), never_faulty)
        daemon.after_polls(1, meanwhile=never_faulty)

    ends_with_nobody_charged(daemon)
    assert "a signal has stopped it" in daemon.log
    assert not any("timed_out" in event["codes"] for event in daemon.events())


def test_a_worker_that_is_killed_again_and_again_is_our_own_trouble(host, serve, cli, gpus):
    daemon = serve(grace=0)
    comes_to(daemon, "fine")
    # However slow this test is, no worker then gets through a poll before it is killed.
    host.nvml.fail("hang", INIT)

    def has_given_up(view):
        daemon.signal_workers(signal.SIGKILL)
        return view.state() == "no_worker"

    view = daemon.until(has_given_up, never_faulty)

    assert "has lost a worker process" in view.data["warnings"][0]
    check = cli("check")
    assert (check.exit_code, "nvidia no_worker; warning: " in check.stdout) == (3, True)
    host.nvml.repair()
    ends_with_nobody_charged(daemon)
    daemon.until(lambda view: not view.data["warnings"])


@pytest.mark.parametrize(
    ("shortage", "words"),
    [
        ({"fork_errno": errno.EAGAIN}, "cannot be started (Resource temporarily unavailable)"),
        ({"worker_threads": 1}, "can't start new thread"),
        ({"worker_threads": 2}, "no thread can be started"),
    ],
)
@pytest.mark.long
def test_no_process_or_thread_for_a_worker_is_our_own_trouble(host, serve, gpus, shortage, words):
    libc = Libc(host)
    daemon = serve(env=libc.env, grace=0)
    comes_to(daemon, "fine")

    libc.set(**shortage)
    daemon.signal_workers(signal.SIGKILL)

    warns_of(daemon, words)
    libc.set(**dict.fromkeys(shortage, 0))
    ends_with_nobody_charged(daemon)


@contextlib.contextmanager
def no_descriptors(pid):
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    yield
    with contextlib.suppress(ProcessLookupError):
        resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)


def test_a_daemon_with_no_descriptor_left_says_so(serve, gpus):
    daemon = serve(grace=0)
    comes_to(daemon, "fine")

    with no_descriptors(daemon.process.pid):
        daemon.signal_workers(signal.SIGKILL)
        warns_of(daemon, "Too many open files")

    ends_with_nobody_charged(daemon)


def test_a_worker_with_no_descriptor_left_is_replaced(serve, gpus):
    daemon = serve(grace=0)
    comes_to(daemon, "fine")
    (worker,) = eventually(lambda: len(pids := daemon.workers()) == 1 and pids)

    with no_descriptors(worker):
        view = daemon.until(lambda view: view.data["warnings"], never_faulty)

    assert "Too many open files" in view.data["warnings"][0]
    ends_with_nobody_charged(daemon)


def test_with_no_thread_an_xid_is_acted_on_from_memory(host, serve, gpus):
    (libc := Libc(host)).set(daemon_threads=2)
    daemon = serve(env=libc.env)
    comes_to(daemon, "fine")
    # The daemon's one thread stays in this read.
    os.mkfifo(pipe := host.folder / "pipe")
    pipe.replace(host.root / "proc/meminfo")
    daemon.until(lambda view: any("procfs" in w and "blocks" in w for w in view.data["warnings"]))

    gpus[0].announce(48)

    daemon.until(lambda view: view.codes(gpus[0]) == ["xid_48"])
    daemon.until(lambda view: any("(no thread can be" in w for w in view.data["warnings"]))
    libc.set(daemon_threads=0)
    daemon.saved(lambda state: state["latches"])


def test_a_library_that_is_slow_to_open_is_given_time_to_finish(host, serve, gpus):
    host.nvml.set(init_us=2_000_000)
    daemon = serve(init_deadline=1, grace=LONG)

    ends_with_nobody_charged(daemon)

    assert daemon.view().probes["nvidia"]["worker_starts"] == 1


def test_a_host_that_is_too_short_of_memory_to_open_the_library_is_not_faulty(host, serve, gpus):
    host.nvml.fail(20, INIT)
    daemon = serve(grace=0)

    warns_of(daemon, "Insufficient Memory")
    host.nvml.repair()

    ends_with_nobody_charged(daemon)


@pytest.mark.long
@pytest.mark.parametrize("count", [1, 8])
@pytest.mark.parametrize("trouble", ["no fork", "a slow open", "a frozen daemon"])
def test_a_short_stall_and_then_trouble_that_outlasts_grace_is_no_fault(
    host, serve, count, trouble
):
    gpu, *_ = host.add_nvidia(count)
    libc = Libc(host)
    daemon = serve(env=libc.env, deadline="500ms", grace=4, keep_open=count == 1)
    comes_to(daemon, "fine")
    gpu.fail("lock", "nvmlDeviceGetUtilizationRates")
    comes_to(daemon, "unknown")
    past_grace = time.monotonic() + 5

    if trouble == "no fork":
        libc.set(fork_errno=errno.EAGAIN)
    elif trouble == "a slow open":
        host.nvml.fail("hang", INIT)
    else:
        daemon.process.send_signal(signal.SIGSTOP)
    gpu.repair()
    eventually(lambda: time.monotonic() > past_grace)
    daemon.process.send_signal(signal.SIGCONT)
    libc.set(fork_errno=0)
    host.nvml.repair()

    comes_to(daemon, "fine")
    assert not daemon.has_convicted()
