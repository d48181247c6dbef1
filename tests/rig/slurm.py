"""A real Slurm of one node, on what `export slurm` prints."""

import os
import re
import shlex
import stat
import subprocess
import sys
import time

from rig.daemon import eventually
from rig.programs import REPOSITORY, free_port, output, program, running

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
SchedulerParameters=sched_interval=1,batch_sched_delay=0,nohold_on_prolog_fail
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
{more}
{types}
{node} NodeHostname=localhost NodeAddr=127.0.0.1 \\
    CPUs={cpus} Sockets=1 CoresPerSocket={cpus} RealMemory=4096
PartitionName=all Nodes=gpu-17 Default=YES State=UP {partition}
"""
HOOKS = {"HealthCheckProgram": "health-check", "Prolog": "prolog", "Epilog": "epilog"}
# The job leaves a file with its GPU's number, and stays until it is told to go.
STAY = "echo $SLURM_JOB_GPUS >$SLURM_JOB_ID.ran; until [ -e $SLURM_JOB_ID.go ]; do sleep 0.1; done"


def has_run(slurm, job):
    return (slurm.folder / f"{job}.ran").exists()


def finish(slurm, job):
    (slurm.folder / f"{job}.go").touch()
    eventually(lambda: slurm.job_state(job) == "COMPLETED", 60)


class Slurm:
    def __init__(self, host, stack):
        self.host, self.stack, self.folder = host, stack, host.folder / "slurm"
        (self.folder / "spool").mkdir(parents=True)
        self.env = {**os.environ, "SLURM_CONF": str(self.folder / "slurm.conf")}
        # The hooks' settings.
        (self.folder / "bin").mkdir()
        self.settings = self.folder / "nodetally.toml"
        self.settings.touch()

    def start(self, export, *settings, hooks=False, cpus=8, partition=""):
        folder = self.folder
        for file in set(re.findall(r"/dev/([\w/-]+)", export)):
            (folder / file).parent.mkdir(exist_ok=True)
            os.mknod(folder / file, stat.S_IFCHR | 0o666, os.makedev(1, 3))
        (folder / "gres.conf").write_text(export.replace("/dev/", f"{folder}/"))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        types, node = re.findall(r"^# (\w+=.*)", export, re.MULTILINE)
        ports = free_port(), free_port()
        wrappers = [f"{key}={self._wrap(name)}" for key, name in HOOKS.items() if hooks]
        more = "\n".join([*wrappers, *settings])
        (folder / "slurm.conf").write_text(SLURM_CONF.format(**locals()))
        self._start("slurmctld")
        self.start_slurmd()
        self.comes_to("idle none")
        return self

    def _wrap(self, name):
        """slurmd passes no variables on, so a wrapper tells the real script where things are."""
        variables = {
            "PATH": f"{self.folder}/bin:{os.path.dirname(sys.executable)}",
            "NODETALLY_CONFIG": str(self.settings),
            "NODETALLY_HOST_ROOT": str(self.host.root),
            "NODETALLY_STATE_DIR": str(self.host.state_dir),
        }
        words = [f"{key}={value}" for key, value in variables.items()]
        command = shlex.join(["/usr/bin/env", *words, str(REPOSITORY / f"config/slurm-{name}")])
        file = self.folder / name
        file.write_text(f"#!/bin/sh\nexec {command} 2>>{self.folder}/hooks.log\n")
        file.chmod(0o755)
        return file

    def _start(self, name, *flags):
        log = self.folder / f"{name}.log"
        return self.stack.enter_context(running(log, program(name), "-D", *flags, env=self.env))

    def start_slurmd(self, *flags):
        self.slurmd = self._start("slurmd", *flags, "-N", "gpu-17")

    def shut_down(self, *options):
        """The first half of `scontrol reboot`."""
        self("scontrol", "reboot", *options, "gpu-17")
        eventually(lambda: "REBOOT_ISSUED" in self("scontrol", "show", "node"))
        issued = int(time.time())
        self.slurmd.terminate()
        self.slurmd.wait()
        # Slurm counts in whole seconds, and ignores a boot that seems to precede its request.
        eventually(lambda: int(time.time()) > issued)

    def boot(self):
        """The second half. Returns the node's state as it has registered."""
        self.start_slurmd("-b")
        eventually(lambda: "REBOOT_ISSUED" not in self("scontrol", "show", "node"), 60)
        return self.state()

    def __call__(self, name, *arguments):
        return output(program(name), *arguments, env=self.env, cwd=self.folder).strip()

    def state(self):
        """Without the star of a node that Slurm has not heard from since its state was set."""
        return self("sinfo", "-ho", "%T %E").replace("* ", " ", 1)

    def comes_to(self, state):
        try:
            eventually(lambda: self.state() == state, 60)
        except AssertionError:
            raise AssertionError(f"{self.state()!r}, not {state!r}") from None

    def update(self, *values):
        self("scontrol", "update", "NodeName=gpu-17", *values)

    def hook(self, name, **variables):
        """Run a hook as slurmd would, and return its exit status."""
        env = {"SLURMD_NODENAME": "gpu-17", "SLURM_CONF": self.env["SLURM_CONF"], **variables}
        return subprocess.run([self.folder / name], env=env, timeout=60).returncode

    @property
    def hooks_log(self):
        file = self.folder / "hooks.log"
        return file.read_text() if file.exists() else ""

    def after_check(self):
        """The node's state after one health check."""
        assert self.hook("health-check") == 0
        return self.state()

    def submit(self, gres, script, *options):
        return self("sbatch", "--parsable", f"--gres={gres}", *options, "--wrap", script)

    def spy_on(self, *commands, first=":"):
        """Log each call that a hook makes of some commands. `first` is a line to run before it."""
        for name in commands:
            lines = [f'echo {name} "$@" >>{self.folder}/calls', first, f'exec {program(name)} "$@"']
            (script := self.folder / "bin" / name).write_text("\n".join(["#!/bin/sh", *lines, ""]))
            script.chmod(0o755)

    def calls(self):
        """Those since this was last asked."""
        (file := self.folder / "calls").touch()
        lines = file.read_text().splitlines()
        file.unlink()
        return lines

    def placeholders(self):
        """The GPUs of each job of nodetally's, by its id."""
        jobs = self("squeue", "-h", "-n", "nodetally-hold-gpu-17", "-t", "PD,R", "-o", "%A").split()
        shown = {job: self("scontrol", "-d", "show", "job", job) for job in jobs}
        return {job: "".join(re.findall(r"IDX:([^)]*)", text)) for job, text in shown.items()}

    def reservations(self):
        return re.findall(r"ReservationName=(\S+)", self("scontrol", "show", "reservation"))

    def job_state(self, job):
        return self("squeue", "-h", "--states=all", f"--jobs={job}", "--format=%T")
