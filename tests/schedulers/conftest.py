import os

import pytest

from rig.programs import lacking


@pytest.fixture(autouse=True, scope="session")
def isolated():
    if not os.environ.get("TESTS_ARE_ISOLATED"):
        lacking("a private network (run these as root, through tests/rig/isolated)")
