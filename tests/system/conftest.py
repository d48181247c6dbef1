import os

import pytest

from rig.kubernetes import control_plane
from rig.programs import lacking


@pytest.fixture
def api(tmp_path_factory):
    """A control plane for a real kubelet to join."""
    if not os.environ.get("TESTS_ARE_ISOLATED"):
        lacking("a private network (run this as root, through tests/rig/isolated)")
    with control_plane(tmp_path_factory.mktemp("kubernetes")) as started:
        started.start_controllers(
            "daemonset-controller",
            "resourceclaim-controller",
            "root-ca-certificate-publisher-controller",
        )
        yield started
