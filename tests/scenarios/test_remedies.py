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


def test_following_the_remedies_brings_every_device_back(host, serve, cli):
    failed, split, cordoned = host.add_nvidia(3)
    split.split({0: "1g.10gb"})
    daemon = serve()
    daemon.settled()
    for gpu in (failed, split):
        gpu.announce(48)
    cli("cordon", cordoned.id, "--owner", "-night shift's $job")
    cli("cordon")
    view = daemon.until(lambda view: all("xid_48" in view.codes(gpu) for gpu in (failed, split)))
    assert commands(view[failed]["reasons"][0]["remedy"]) == [
        ["nodetally", "pause"],
        ["nvidia-smi", "--gpu-reset", "-i", failed.id],
        ["nodetally", "resume"],
        ["nodetally", "clear", failed.id],
    ]

    for device in (failed, f"{split.id}-mig1.0", cordoned):
        for reason in view[device]["reasons"]:
            for program, *words in commands(reason["remedy"]):
                assert program != "nodetally" or cli(*words).exit_code == 0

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


# nvidia-smi exits 255 while another client holds the GPU.
@pytest.mark.parametrize(("status", "codes"), [(0, []), (255, ["xid_95"])])
def test_a_pasted_remedy_returns_the_gpu_only_if_its_reset_has_worked(
    host, serve, cli, status, codes
):
    gpu, other = host.add_nvidia(2)
    daemon = serve()
    daemon.settled()
    gpu.announce(95)
    daemon.until(lambda view: view.codes(gpu))

    lines = "\n".join(to_paste(cli, gpu.id))
    subprocess.run(["sh"], input=lines, text=True, env=with_nvidia_smi(host, f"exit {status}"))

    assert (
        daemon.until(lambda view: other.id in view.offered and view.state() == "ok").codes(gpu)
        == codes
    )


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


def test_no_clear_is_pasted_for_a_card_that_is_worn_out(host, serve):
    (gpu,) = host.add_nvidia(unrepairable=1, ecc_uncorrected=1)
    daemon = serve()
    daemon.settled()

    gpu.announce(48)

    view = daemon.until(lambda view: "xid_48" in view.codes(gpu))
    assert not any("clear" in line for r in view[gpu]["reasons"] for line in r["commands"])


def test_no_remedy_has_a_bare_clear():
    remedies = [rules.rule_for(code, {}).remedy for code in (*rules.RULES, "of_a_later_release")]

    assert [remedy for remedy in remedies if "clear`" in remedy] == []


def test_a_reset_that_may_hit_other_cards_waits_for_the_whole_node(host, show):
    (alone,) = host.add_nvidia(field230=1)
    (by_bus,) = host.add_nvidia(field230=6)
    metax, _ = host.add_metax(2)
    metax.set(unavailable="a hang")
    (amd,) = vendors.amd(host, 1)
    host.write(f"{host.function(amd)}/ras/gpu_vram_bad_pages", "0x00000001 : 0x00001000 : P")

    view = show()

    reasons = [view[card]["reasons"][0] for card in (alone, by_bus, metax, amd)]
    assert [commands(reason["remedy"])[1][:3] for reason in reasons] == [
        ["nvidia-smi", "--gpu-reset", "-i"],
        ["nvidia-smi", "-r", "bus"],
        ["mx-smi", "-r", "-i"],
        ["amd-smi", "reset", "--gpureset"],
    ]
    waits = [("all jobs on the node" in r["remedy"], bool(r["commands"])) for r in reasons]
    assert waits == [(False, True), (True, False), (True, False), (True, False)]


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
        counted: "Once its jobs have ended, run `nodetally pause`",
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
