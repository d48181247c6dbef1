"""Who is using a device, and the other views of the same readings."""

import signal
import subprocess

import pytest

from rig.daemon import COMMAND, eventually
from rig.host import GIB

POD = "0f9c1a2b-1111-2222-3333-444455556666"
CONTAINER = "ab" * 32


def add_process(host, pid, cgroup="0::/user.slice", uid=1000):
    host.write("etc/passwd", "ada:x:1000:1000::/home/ada:/bin/sh")
    host.write(f"proc/{pid}/status", f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}")
    host.write(f"proc/{pid}/comm", "python")
    host.write(f"proc/{pid}/cgroup", cgroup)


@pytest.mark.parametrize(
    ("vendor", "cgroup", "kind", "workload"),
    [
        (
            "nvidia",
            "0::/system.slice/slurmstepd.scope/job_4711/step_0/user/task_0",
            "slurm",
            "4711",
        ),
        ("nvidia", "0::/slurmstepd.scope/s5K1KKYAYG5D00/step_0", "slurm", "s5K1KKYAYG5D00"),
        ("metax", "4:memory:/slurm/uid_1000/job_12/step_batch", "slurm", "12"),
        ("nvidia", f"0::/kubepods/burstable/pod{POD}/{CONTAINER}", "pod", POD),
        (
            "nvidia",
            f"0::/kubepods-pod{POD.replace('-', '_')}.slice/cri-{CONTAINER}.scope",
            "pod",
            POD,
        ),
        ("nvidia", f"0::/system.slice/docker-{CONTAINER}.scope", "container", "ab" * 6),
        ("nvidia", "0::/user.slice/user-1000.slice/session-1.scope", None, None),
    ],
)
def test_a_process_is_traced_to_its_user_and_workload(host, show, vendor, cgroup, kind, workload):
    (card,) = getattr(host, f"add_{vendor}")(processes=f"77:{GIB}")
    add_process(host, 77, cgroup)

    assert show(processes=True)[card]["processes"] == [
        dict(
            pid=77,
            memory_bytes=GIB,
            command="python",
            user="ada",
            workload_kind=kind,
            workload=workload,
        )
    ]


def test_processes_are_off_by_default_and_degrade_clearly(host, show, cli):
    (gpu,) = host.add_nvidia(processes=f"77:{GIB}")

    assert show()[gpu]["processes"] is None
    view = show(processes=True)
    assert (view[gpu]["processes"][0]["user"], view.codes(gpu), view.gpus) == (
        None,
        ["processes_hidden"],
        (1, 1),
    )
    add_process(host, 77, uid=4242)
    assert "77  4242  python" in cli("show", processes=True).stdout


def test_workload_series_are_per_job_and_bounded(host, serve):
    for pid in range(100, 160):
        add_process(host, pid, f"0::/slurm/job_{pid // 2}")
    (gpu,) = host.add_nvidia(processes=",".join(f"{pid}:{pid}" for pid in range(100, 160)))
    daemon = serve(processes=True)
    daemon.settled()

    held = [s for s in daemon.samples() if s.name == "nodetally_workload_memory_bytes"]

    assert (len(held), sum(sample.value for sample in held)) == (17, sum(range(100, 160)))
    assert daemon.metric("workload_processes", device=gpu.id, workload="79", user="ada") == 2


def test_dcgms_names_units_and_labels_cover_every_vendor(host, serve):
    gpu, split = host.add_nvidia(2, load=37, used=GIB)
    split.split({0: "1g.10gb"})
    (card,) = host.add_metax()
    daemon = serve()
    daemon.settled()
    for xid in (31, 13, 31):
        gpu.announce(xid)
    daemon.until(lambda view: view[gpu]["event_counts"].get("xid_31") == 2)

    samples = daemon.samples("/metrics/dcgm")

    def of(**labels):
        return {s.name[12:]: s.value for s in samples if labels.items() <= s.labels.items()}

    assert {
        "GPU_UTIL": 37,
        "FB_USED": 1024,
        "SM_CLOCK": 1980,
        "TOTAL_ENERGY_CONSUMPTION": 123456789,
        "XID_ERRORS": 31,
    }.items() <= of(gpu="0", UUID=gpu.uuid, device="nvidia0", pci_bus_id="00000000:18:00.0").items()
    assert of(gpu="1", GPU_I_PROFILE="1g.10gb", GPU_I_ID="1")["FB_TOTAL"] == 10240
    assert "FB_TOTAL" not in of(gpu="1", GPU_I_ID="")
    assert of(gpu="2", UUID=card.uuid, modelName="MXC500", Hostname="gpu-17")["POWER_USAGE"] == 57


def test_metrics_negotiate_openmetrics_and_gzip(host, serve):
    host.add_nvidia()
    daemon = serve()
    daemon.settled()

    plain = daemon.get("/metrics", headers={"Accept-Encoding": "identity"})
    modern = daemon.get(
        "/metrics", headers={"Accept": "application/openmetrics-text; version=1.0.0"}
    )

    assert plain.headers["content-type"].startswith("text/plain; version=0.0.4")
    assert modern.headers["content-type"].startswith("application/openmetrics-text")
    assert [r.headers.get("content-encoding") for r in (plain, modern)] == [None, "gzip"]
    assert [r.text.endswith("# EOF\n") for r in (plain, modern)] == [False, True]


def interruptible():
    """A test run in the background inherits an ignored SIGINT."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def test_show_watch_follows_the_daemon_and_says_when_it_is_gone(host, serve):
    (gpu,) = host.add_nvidia()
    daemon = serve()
    daemon.settled()
    frames = host.folder / "frames"

    with (
        frames.open("w") as file,
        subprocess.Popen(
            [*COMMAND, "show", "--watch"],
            env=host.environment(),
            stdout=file,
            preexec_fn=interruptible,
        ) as watch,
    ):
        try:
            gpu.announce(79)
            eventually(lambda: "fallen off the bus" in frames.read_text())
            daemon.stop()
            eventually(lambda: "NO DATA" in frames.read_text())
        finally:
            watch.send_signal(signal.SIGINT)

    assert watch.returncode == 0
