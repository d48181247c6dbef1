"""A daemon with a /dev of its own, as in the chart's pod. That takes root and a mount namespace."""

import os
import shutil
import stat
from pathlib import Path

from rig.daemon import COMMAND
from rig.programs import program

# The numbers of /dev/null and /dev/zero stand in for the driver's.
NULL, ZERO = os.makedev(1, 3), os.makedev(1, 5)


def with_own_dev(*more):
    steps = ["mount -t tmpfs tmpfs /dev", "mknod -m 666 /dev/null c 1 3", *more, 'exec "$@"']
    return [program("unshare"), "--mount", "sh", "-ec", "\n".join(steps), "sh", *COMMAND]


def make_files(dev, number, *names):
    for name in names:
        (dev / name).parent.mkdir(parents=True, exist_ok=True)
        os.mknod(dev / name, stat.S_IFCHR | 0o666, number)


def start_drivers_container(host, number):
    root = host.root / "run/nvidia/driver"
    make_files(root / "dev", number, "nvidiactl", "nvidia0", "nvidia-caps/nvidia-cap1", "sda")
    (root / "usr/lib64").mkdir(parents=True)
    host.nvml.install()
    host.nvml.file.rename(root / "usr/lib64" / host.nvml.file.name)
    return root


def files_of(daemon):
    dev = Path(f"/proc/{daemon.process.pid}/root/dev")
    found = (file for file in dev.rglob("*") if file.is_char_device() and file.name != "null")
    return {str(file.relative_to(dev)): file.stat().st_rdev for file in found}


def test_a_drivers_container_is_found_when_it_comes_late_and_when_it_is_replaced(host, serve):
    host.add_nvidia()
    host.nvml.set(control_file="/dev/nvidiactl").uninstall()
    daemon = serve(command=with_own_dev(), copy_device_files=True)
    daemon.until(lambda view: view.state() == "no_library")
    names = ("nvidiactl", "nvidia0", "nvidia-caps/nvidia-cap1")

    for number in (NULL, ZERO):
        root = start_drivers_container(host, number)
        daemon.until(lambda view: view.verdict == "fine")
        assert files_of(daemon) == dict.fromkeys(names, number)
        shutil.rmtree(root)
        daemon.until(lambda view: view.state() == "no_library")


def test_without_the_setting_no_file_is_made(host, serve):
    host.add_nvidia()
    host.nvml.set(control_file="/dev/nvidiactl")
    start_drivers_container(host, NULL)

    daemon = serve(command=with_own_dev())

    daemon.until(lambda view: view.state() == "driver_not_loaded")
    assert files_of(daemon) == {}


def test_the_hosts_files_are_copied_for_every_vendor_with_a_library(host, serve):
    host.add_nvidia()
    host.add_metax()
    host.nvml.set(control_file="/dev/nvidiactl")
    names = ("nvidiactl", "nvidia0", "nvidia-uvm", "mxcd", "mxnd", "dri/renderD128")
    make_files(host.root / "dev", ZERO, *names, "sda")

    daemon = serve(command=with_own_dev(), copy_device_files=True)

    daemon.until(lambda view: view.gpus == (2, 2))
    assert files_of(daemon) == dict.fromkeys(names, ZERO)


def test_files_that_cannot_be_made_are_our_trouble_and_no_fault(host, serve):
    host.add_nvidia()
    start_drivers_container(host, NULL)

    daemon = serve(command=with_own_dev("mount -o remount,ro /dev"), copy_device_files=True)

    view = daemon.until(lambda view: "Read-only" in view.probes["nvidia"]["message"])
    assert (view.verdict, daemon.has_convicted()) == ("unknown", False)
