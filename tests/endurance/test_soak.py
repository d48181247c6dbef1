"""Many polls with one vendor failing for good must leak nothing."""

import contextlib
import itertools
import os
import re
from pathlib import Path

from rig.daemon import eventually
from rig.ports import Port

POLLS = int(os.environ.get("SOAK_POLLS", "1500"))
# As `sitecustomize`, this notes each place that interns a string, in a file for each process.
NOTE_INTERNING = """
import os, sys

def intern(text, real=sys.intern):
    frame = sys._getframe(1)
    while frame and not frame.f_globals.get("__name__", "").startswith("nodetally"):
        frame = frame.f_back
    if frame:
        with open(f"{os.path.dirname(__file__)}/{os.getpid()}", "a") as file:
            print(f"{frame.f_code.co_filename}:{frame.f_lineno}", file=file)
    return real(text)

sys.intern = intern
"""


def footprint(daemon):
    """Resident KiB, descriptors and processes, at a moment when no retry is under way."""

    def of(pid):
        status = Path(f"/proc/{pid}/status").read_text()
        return int(re.search(r"VmRSS:\s+(\d+)", status)[1]), len(os.listdir(f"/proc/{pid}/fd")), 1

    samples = []
    while len(samples) < 30:
        daemon.after_polls(3)
        with contextlib.suppress(OSError, TypeError):
            parts = [of(pid) for pid in (daemon.process.pid, *daemon.workers())]
            samples.append(tuple(map(sum, zip(*parts, strict=True))))
    return tuple(map(min, zip(*samples, strict=True)))


def test_memory_descriptors_and_processes_stay_flat(host, serve):
    gpu, *_ = host.add_nvidia(8, field91=18, field165=1)
    Port(host, "mlx5_0")
    pids = itertools.count(100)
    host.add_metax(2)
    host.mxsml.fail(1, "mxSmlInit")
    daemon = serve(interval="2ms", deadline="10s", processes=True, profiling=True)

    def poll_until(count):
        def reached():
            # The kernel log grows, and one job follows another. Neither adds to the history,
            # which takes memory until it is full.
            host.log(*["usb 1-1: reset"] * 20)
            host.add_process(pid := next(pids), f"0::/slurm/job_{pid}")
            gpu.set(processes=f"{pid}:1", used=pid)
            assert daemon.metric("resource_allocatable", resource="GPU") == 8
            return daemon.view().probes["nvidia"]["polls"] >= count

        daemon.settled()
        eventually(reached, timeout=60 + count / 10)
        return footprint(daemon)

    course = [poll_until(POLLS * quarter // 4) for quarter in (1, 2, 3, 4)]

    before, *_, after = course
    failures = daemon.view().probes["metax"]["polls"]
    print(f"\nKiB, descriptors, processes: {course}; {failures} failed MetaX polls")
    assert after[0] <= before[0] + 2048
    assert after[1:] == before[1:]
    assert (daemon.view().state("metax"), failures > 3) == ("failed", True)


def test_a_poll_interns_no_string(host, serve, tmp_path):
    """`linux/sysfs.py` says what that costs. Only the long soak runs long enough to see it."""
    gpu, *_ = host.add_nvidia(2, field91=18, field165=1)
    Port(host, "mlx5_0")
    host.add_process(100, "0::/slurm/job_100")
    gpu.set(processes="100:1")
    host.add_metax(2)
    host.mxsml.fail(1, "mxSmlInit")
    (notes := tmp_path / "notes").mkdir()
    (notes / "sitecustomize.py").write_text(NOTE_INTERNING)
    daemon = serve(env={"PYTHONPATH": str(notes)}, interval="2ms", deadline="10s", processes=True)

    def noted():
        return {file.name: file.read_text().splitlines() for file in notes.glob("[0-9]*")}

    def places():
        """Those that intern while the slowest readings and a retry have their turn."""
        before, retries = noted(), daemon.view().probes["metax"]["polls"]
        daemon.after_polls(70)
        eventually(lambda: daemon.view().probes["metax"]["polls"] > retries + 1)
        # MetaX's workers come and go, and what they intern goes with them.
        lasting = before.keys() & {str(pid) for pid in (daemon.process.pid, *daemon.workers())}
        assert len(lasting) >= 2
        return {place for pid in lasting for place in noted()[pid][len(before[pid]) :]}

    daemon.settled()

    # What happens once, such as a late import, is in only one of the two.
    assert places() & places() == set()
