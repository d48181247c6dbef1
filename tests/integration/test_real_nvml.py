"""NVIDIA's own libraries, which `make build/nvml` unpacks. They load on a host with no driver."""

import ctypes
import re
from pathlib import Path

import pytest

from rig.daemon import codes
from rig.programs import REPOSITORY, lacking, output

# The fields that change. Driver 470 has no module id, and counts its own reserve as memory in use.
AFFECTED = {
    "470": {"slot", "memory_reserved_bytes", "memory_used_bytes"},
    "535": set(),
    "550": set(),
}


@pytest.fixture(params=AFFECTED)
def driver(request):
    return request.param


@pytest.fixture
def real(driver):
    found = (REPOSITORY / "build/nvml").rglob(f"libnvidia-ml.so.{driver}.*")
    return next(found, None) or lacking("build/nvml")


def test_with_no_driver_the_probe_says_so(host, show, real):
    if Path("/proc/driver/nvidia").exists():
        pytest.skip("this host has NVIDIA's driver")
    (gpu,) = host.add_nvidia()
    host.nvml.uninstall()
    host.nvml.file.symlink_to(real)

    view = show()

    assert (view.state(), view.codes(gpu)) == ("driver_not_loaded", ["driver_not_loaded"])


def test_each_call_that_a_driver_lacks_costs_only_its_field(host, show, real, driver):
    """The fake answers as a GPU would, but has only the functions that the real library has."""
    sound, bad = host.add_nvidia(2, serial="1650124014249", field91=18, field165=1, module=3)
    bad.set(remap_failed=1)
    whole = show()[sound]
    fake = re.findall(r" T (nvml\w+)", output("nm", "-D", host.nvml.file))
    library = ctypes.CDLL(str(real))
    absent = [name for name in fake if not hasattr(library, name)]
    host.nvml.drop_symbols(*absent)

    view = show()

    def fields(device):
        return {k: v for k, v in (device | device["readings"]).items() if k != "readings"}

    changed = {name for name, value in fields(view[sound]).items() if value != fields(whole)[name]}
    assert "nvmlDeviceGetTemperatureV" in absent
    assert (view.offered, codes(view[sound]), view.codes(bad)) == ({sound.id}, [], ["remap_failed"])
    assert changed == AFFECTED[driver]
