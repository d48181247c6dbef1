"""Boots Debian under qemu, with no network device, and has guest.sh put the packages to work."""

import re
import shutil
from pathlib import Path

import pytest

from rig.host import Host
from rig.packages import package
from rig.programs import REPOSITORY, output, program
from rig.qemu import boot_command
from rig.wheels import download_for_debian, wheel

HERE = Path(__file__).parent
RELEASED = "1913de7"
GUEST_UNIT = """
[Unit]
After=basic.target dbus.service
Wants=dbus.service
SuccessAction=poweroff-force
FailureAction=poweroff-force
[Service]
Type=oneshot
ExecStart=/bin/bash /srv/guest.sh
StandardOutput=tty
StandardError=tty
TTYPath=/dev/ttyS0
"""


def released_wheel(folder):
    folder.mkdir()
    output(program("git"), "archive", "-o", folder / "source.tar", RELEASED, cwd=REPOSITORY)
    output("tar", "-xf", "source.tar", cwd=folder)
    return wheel(folder, folder)


def fill(root, scenario):
    output("cp", "-a", REPOSITORY / "build/debian", root)
    for ending in (".deb", ".rpm", ".tar.gz"):
        shutil.copy(package(ending), root / "srv")
    if scenario.stem == "upgrades":
        download_for_debian(root / "srv/wheels", wheel(root.parent))
        download_for_debian(root / "srv/released", released_wheel(root.with_name("released")))
        apt = ["chroot", root, "apt-get", "-qq"]
        output(*apt, "update")
        output(*apt, "install", "--no-install-recommends", "rpm")
    # The guest's apt would be slow to read these.
    shutil.rmtree(root / "var/lib/apt/lists")
    Host(root / "srv/fake").add_nvidia(4)
    shutil.copy(HERE / "guest.sh", root / "srv")
    shutil.copy(scenario, root / "srv/scenario.sh")
    manual = (REPOSITORY / "docs/site-checks.md").read_text()
    (root / "srv/trial.sh").write_text(re.search(r"```sh\n(.*?)```", manual, re.DOTALL)[1])
    (root / "etc/systemd/system/guest.service").write_text(GUEST_UNIT)


@pytest.mark.parametrize("name", ["hardening", "upgrades"])
def test_under_real_systemd(tmp_path, name):
    root, scenario, console = tmp_path / "root", HERE / f"{name}.sh", tmp_path / "console.log"
    fill(root, scenario)
    command = boot_command(root, "-m", "1536", "-nic", "none", "-serial", f"file:{console.name}")

    output(*command, cwd=tmp_path, timeout=3600)

    said = console.read_text(errors="replace")
    print(re.sub(r"\x1b(\[[\d;?]*)?[a-zA-Z]", "", said))
    claims = re.findall(r'^passed "(.*)"', scenario.read_text(), re.MULTILINE)
    assert re.findall(r"passed: (.*)", said) == claims
