"""Every file below the folder that RECORDINGS names; by default, our own fixtures."""

import fnmatch
import json
import os
import tomllib
from pathlib import Path

import pytest

from rig.daemon import codes
from rig.programs import REPOSITORY

FOLDER = Path(os.environ.get("RECORDINGS") or REPOSITORY / "tests/fixtures/recordings")
ANSWERS = tomllib.loads(Path(__file__).with_name("answers.toml").read_text())
FILES = [
    f for f in sorted(FOLDER.rglob("*")) if f.is_file() and f.stem not in ("README", "LICENSE")
]


def test_the_folder_has_files():
    assert FILES, f"there is no file below {FOLDER}"


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_a_file_replays_to_its_answer(cli, file):
    wanted = next((a for name, a in ANSWERS.items() if fnmatch.fnmatch(file.name, name)), {})

    done = cli("replay", file, "--json")

    if done.exit_code == 2:
        if not wanted:
            pytest.skip(done.stderr.strip())
        assert "refusal" in wanted, done.stderr
        assert wanted["refusal"] in done.stderr
        return
    node = json.loads(done.stdout)
    print(f"\n{file.name}: {node['verdict']}: {node['why']}", end=" ")
    if said := node["recording"]["daemon_said"]:
        wanted = {"verdict": said.partition(":")[0]} | wanted
    if not wanted:
        pytest.skip(f"{file.name} has no answer in answers.toml")
    devices = node["devices"]
    found = {
        "verdict": node["verdict"],
        "cards": sum(not device["parent"] for device in devices),
        "reasons": sorted({code for device in devices for code in codes(device)}),
        "events": {device["id"]: sorted(device["event_counts"]) for device in devices},
    }
    assert {key: found.get(key) for key in wanted} == wanted
