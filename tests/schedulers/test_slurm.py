import contextlib
import os
import re
import shlex
import stat
import sys

import pytest

from rig.daemon import eventually
from rig.programs import REPOSITORY, free_port, output, program, running
from rig.vendors import FIXTURES

VARIABLES = {"CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "ZE_AFFINITY_MASK"}
SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
SlurmUser=root
AuthType=auth/none
CredType=cred/none
MpiDefault=none
MailProg=/bin/true
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
HealthCheckProgram={folder}/health
HealthCheckInterval=2
{types}
{node} NodeHostname=localhost NodeAddr=127.0.0.1 CPUs=8 Sockets=1 CoresPerSocket=8
PartitionName=all Nodes=gpu-17 Default=YES State=UP
"""


@pytest.fixture
def slurm(host, tmp_path):
    """Starts Slurm on an export, and returns a function that runs its commands."""
    folder = tmp_path / "slurm"
    (folder / "spool").mkdir(parents=True)
    env = {**os.environ, "SLURM_CONF": str(folder / "slurm.conf")}

    def command(name, *arguments):
        return output(program(name), *arguments, env=env, cwd=folder).strip()

    def start(export):
        for file in set(re.findall(r"/dev/([\w/-]+)", export)):
            (folder / file).parent.mkdir(exist_ok=True)
            os.mknod(folder / file, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(export.replace("/dev/", f"{folder}/"))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        types, node = re.findall(r"^# (\w+=.*)", export, re.MULTILINE)
        ports = free_port(), free_port()
        (folder / "slurm.conf").write_text(SLURM_CONF.format(**locals()))
        # slurmd passes no variables on, so a wrapper tells the real script where things are.
        variables = {
            "PATH": os.path.dirname(sys.executable),
            "SLURM_CONF": env["SLURM_CONF"],
            "NODETALLY_STATE_DIR": str(host.state_dir),
        }
        script = REPOSITORY / "config/slurm-health-check"
        words = [
            "/usr/bin/env",
            *(f"{name}={value}" for name, value in variables.items()),
            str(script),
        ]
        (folder / "health").write_text(f"#!/bin/sh\n{shlex.join(words)}\necho >>{folder}/checks\n")
        (folder / "health").chmod(0o755)
        for name, *flags in (["slurmctld"], ["slurmd", "-N", "gpu-17"]):
            stack.enter_context(
                running(folder / f"{name}.log", program(name), "-D", *flags, env=env)
            )
        eventually(lambda: command("sinfo", "-ho", "%T") == "idle", 60)
        return command

    command.folder = folder
    with contextlib.ExitStack() as stack:
        yield start


def test_slurm_runs_gpu_and_shard_jobs_drains_on_a_fault_and_resumes(host, serve, cli, slurm):
    first, second = host.add_nvidia(2)
    first.set(minor=1)
    second.set(minor=0)
    serve().settled()
    run = slurm(cli("export", "slurm", "--shards", "5").stdout)

    def state():
        return run("sinfo", "-ho", "%T %E")

    def after_two_checks():
        checks = run.folder / "checks"
        seen = checks.stat().st_size
        eventually(lambda: checks.stat().st_size >= seen + 2, 60)
        return state()

    assert run("sinfo", "-ho", "%G %f") == "gpu:h100:2,shard:h100:10 nvidia,h100"
    job = "echo $CUDA_VISIBLE_DEVICES"
    assert run("srun", "--gres=gpu:h100:1", "--constraint=nvidia", "sh", "-c", job) == "0"
    # Each ends only once both have started.
    both = f"{job} >$SLURM_JOB_ID.ran; until [ $(ls *.ran | wc -l) = 2 ]; do sleep 0.1; done"
    for _ in range(2):
        run("sbatch", "--gres=shard:2", "--wrap", both)
    eventually(lambda: not run("squeue", "-h"), 60)
    assert [file.read_text() for file in run.folder.glob("*.ran")] == ["0\n", "0\n"]

    first.fail(15)
    eventually(lambda: state() == f"drained nodetally: FAIL: {first.id} unhealthy (lost)", 60)
    first.repair()
    eventually(lambda: state() == "idle none", 60)

    run("scontrol", "update", "NodeName=gpu-17", "State=DRAIN", "Reason=new disks")
    assert after_two_checks() == "drained new disks"
    first.fail(15)
    assert after_two_checks() == "drained new disks"


def test_slurm_runs_jobs_on_odd_types_mig_instances_and_cores(host, cli, slurm):
    host.add_nvidia()[0].split({0: "1g.10gb+me", 1: "3g.40gb"})
    host.add_nvidia(name="NVIDIA TITAN X (Pascal)")
    FIXTURES["aws"].install(host, 2)
    minors = ["gi1/access 12", "gi1/ci0/access 13", "gi2/access 21", "gi2/ci0/access 22"]
    host.write("proc/driver/nvidia-caps/mig-minors", "\n".join(f"gpu0/{line}" for line in minors))

    run = slurm(cli("export", "slurm").stdout)

    for gres in (
        "gpu:h100-mig-1g.10gb-me",
        "gpu:h100-mig-3g.40gb",
        "gpu:titan-x-pascal",
        "neuron_cores:8",
    ):
        assert run("srun", f"--gres={gres}", "echo", "ran") == "ran"
    assert cli("export", "slurm", "--shards=2").exit_code == 2


def test_a_fraction_becomes_shards_of_each_type(host, cli, slurm):
    host.add_nvidia()
    host.add_nvidia(name="NVIDIA L4")

    run = slurm(cli("export", "slurm", limits__GPU="1.4").stdout)

    for gres, device in [("shard:h100:10", "0"), ("shard:l4:4", "1")]:
        assert run("srun", f"--gres={gres}", "printenv", "CUDA_VISIBLE_DEVICES") == device


@pytest.mark.parametrize(
    ("choice", "variables"),
    [("--vendor=intel", ["ZE_AFFINITY_MASK"]), ("--shards=0", sorted(VARIABLES))],
)
def test_jobs_get_the_variables_of_the_vendors_that_were_exported(
    host, cli, slurm, choice, variables
):
    host.add_nvidia()
    FIXTURES["amd"].install(host, 1)
    (intel,) = FIXTURES["intel"].install(host, 1)
    host.write(f"{host.function(intel)}/drm/renderD140")

    run = slurm(cli("export", "slurm", choice).stdout)

    given = {line.partition("=")[0] for line in run("srun", "--gres=gpu:1", "env").splitlines()}
    assert sorted(given & VARIABLES) == variables
