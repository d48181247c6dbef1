"""A remedy's commands work when they are pasted, and pasting all of them does no harm."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from nodetally import rules
from nodetally.api import Reason
from nodetally.merge.remedies import filled
from nodetally.rules.xids import FATAL_XIDS
from rig import vendors
from rig.daemon import eventually
from rig.programs import REPOSITORY


def commands(remedy):
    return [shlex.split(text) for text in re.findall(r"`([^`]+)`", remedy)]


def test_every_remedys_commands_run_as_printed(host, serve, cli):
    (gpu,) = host.add_nvidia()
    host.install_cuda()
    daemon = serve()
    daemon.settled()
    codes = [*rules.RULES, *(f"xid_{xid}" for xid in (13, *FATAL_XIDS))]
    remedies = (filled(Reason(c, "", rules.rule_for(c, {}).remedy), gpu.id).remedy for c in codes)
    ours = {tuple(c[1:]) for remedy in remedies for c in commands(remedy) if c[0] == "nodetally"}

    # In this order, a pause is followed by its end.
    statuses = {words: cli(*words).exit_code for words in sorted(ours, key=_last_if_pausing)}

    assert statuses == dict.fromkeys(ours, 0)
    assert {("clear", gpu.id), ("uncordon", gpu.id), ("pause",), ("resume",)} <= ours


def _last_if_pausing(words):
    return words[0] in ("pause", "resume"), words


@pytest.mark.long
def test_following_the_remedies_brings_every_device_back(host, serve, cli, smi):
    failed, split, cordoned = host.add_nvidia(3)
    split.split({0: "1g.10gb"})
    daemon = serve()
    daemon.settled()
    for gpu in (failed, split):
        gpu.announce(48)
    cli("cordon", cordoned.id, "--owner", "-night shift's $job")
    cli("cordon")
    view = daemon.until(lambda view: all("xid_48" in view.codes(gpu) for gpu in (failed, split)))
    assert to_paste(cli, failed.id) == [f"nodetally repair {failed.id}"]

    for device in (failed, f"{split.id}-mig1.0", cordoned):
        for reason in view[device]["reasons"]:
            for program, *words in commands(reason["remedy"]):
                assert (program, cli(*words, env=smi.env, interval="100ms").exit_code) == (
                    "nodetally",
                    0,
                )

    eventually(lambda: daemon.view().gpus == (3, 3))


def to_paste(cli, device):
    """The lines that `show` prints for pasting."""
    return re.findall(
        r"^    (\S.*?) *$", cli("show", device).stdout.split("READING")[0], re.MULTILINE
    )


def with_nvidia_smi(host, script):
    (program := host.folder / "nvidia-smi").write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    return host.environment(PATH=f"{host.folder}:{Path(sys.executable).parent}:{os.defpath}")


def test_no_command_that_depends_on_a_condition_is_among_those_to_paste(host, serve, cli):
    failing, cordoned, barred, gone = host.add_nvidia(4)
    daemon = serve()
    daemon.settled()
    for _ in range(3):
        failing.announce(48)
        daemon.until(lambda view: "xid_48" in view.codes(failing))
        cli("clear", failing.id)
    barred.set(compute_mode=2)
    gone.unplug()
    daemon.until(lambda view: view.codes(gone) == ["missing"] and view.gpus == (2, 4))
    cli("cordon", cordoned.id)
    cli("cordon")

    assert [to_paste(cli, gpu.id) for gpu in (failing, cordoned, barred, gone)] == [
        [f"nodetally show {failing.id}"],
        [f"nodetally uncordon {cordoned.id}"],
        [],
        [],
    ]


def test_what_is_pasted_for_a_card_that_is_worn_out_does_not_return_it(host, serve, cli):
    (gpu,) = host.add_nvidia(unrepairable=1, ecc_uncorrected=1)
    daemon = serve()
    daemon.settled()

    gpu.announce(48)

    daemon.until(lambda view: "xid_48" in view.codes(gpu))
    results = [cli(*line.split()[1:]) for line in set(to_paste(cli, gpu.id))]
    assert [(r.exit_code, "no reset can mend it" in r.stdout) for r in results] == [(1, True)]


def test_no_remedy_has_a_bare_clear():
    remedies = [rules.rule_for(code, {}).remedy for code in (*rules.RULES, "of_a_later_release")]

    assert [remedy for remedy in remedies if "clear`" in remedy] == []


def test_each_remedy_names_the_step_that_can_work(host, show):
    (tray,) = host.add_nvidia(name="NVIDIA GB200", fabric_state=2)
    (baseboard,) = host.add_nvidia(fabric_state=2)
    (counted,) = host.add_nvidia(ecc_uncorrected=1)
    fallen, guest = host.add_nvidia(2, field230=1)
    host.log(*(f"NVRM: Xid (PCI:{g.id[:-2]}): {n}, pid=7" for g, n in ((fallen, 79), (guest, 151))))
    (amd,) = vendors.amd(host, 1)
    host.write(f"{host.function(amd)}/ras/umc_err_count", "ue: 1\nce: 0")

    view = show()

    steps = {
        tray: "Check the NVLink switch trays",
        baseboard: "Start nvidia-fabricmanager",
        counted: f"Run `nodetally repair {counted.id}`",
        amd: "Once all jobs on the node have ended, reload amdgpu",
        fallen: "Drain and reboot the node",
        guest: "Drain and restart the virtual machine",
    }
    assert {c: view[c]["reasons"][-1]["remedy"][: len(step)] for c, step in steps.items()} == steps


def test_the_unit_makes_nvidias_device_folder_open_to_all_users(host):
    unit = (REPOSITORY / "config/nodetally.service").read_text()
    command = shlex.split(re.search(r"^ExecStartPre=[-+]*(.*)", unit, re.MULTILINE)[1])
    umask = int(re.search(r"^UMask=(.*)", unit, re.MULTILINE)[1], 8)
    # As nvidia-modprobe makes it before 545: with the mode 0755, and no chmod.
    caps = host.folder / "nvidia-caps"
    env = with_nvidia_smi(
        host, f"exec {sys.executable} -c 'import os; os.mkdir(\"{caps}\", 0o755)'"
    )

    subprocess.run(command, env=env, umask=umask, check=True)

    assert caps.stat().st_mode & 0o777 == 0o755
