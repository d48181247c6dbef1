"""Vendors from other distributions, starting with the example in docs/vendors.md."""

import json
import re

import pytest

from rig.daemon import View, run
from rig.programs import REPOSITORY, output
from rig.wheels import PIP

SECTION = (REPOSITORY / "docs/vendors.md").read_text().partition("### As a plug-in")[2]
PROJECT, MODULE = (
    re.search(rf"```{k}\n(.*?)```", SECTION, re.DOTALL)[1] for k in ("toml", "python")
)


def add_cards(host, *temperatures):
    cards = [
        host.add_function(host.new_address(), 0xACE0, 1, 0x120000, "acme") for _ in temperatures
    ]
    for card, millidegrees in zip(cards, temperatures, strict=True):
        host.write(f"{host.function(card)}/temperature", millidegrees)
    return cards


def unpacked(folder, source, name="acme"):
    """A distribution as pip leaves it, which saves building one."""
    (info := folder / "site/plugin-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text(f"[nodetally.probes]\n{name} = nodetally_acme:VENDOR\n")
    (folder / "site/nodetally_acme.py").write_text(source)
    return {"PYTHONPATH": str(folder / "site")}


@pytest.mark.long
def test_the_example_is_installed_and_shows_in_the_map_the_metrics_and_the_exports(host, serve):
    (project := host.folder / "project").mkdir()
    (project / "pyproject.toml").write_text(PROJECT)
    (project / "nodetally_acme.py").write_text(MODULE)
    output(*PIP, "install", "-q", "--no-deps", "--target", host.folder / "site", project)
    env = {"PYTHONPATH": str(host.folder / "site")}
    good, bad = add_cards(host, 41500, "garbled")
    host.add_nvidia()

    daemon = serve(env=env)
    view = daemon.settled()
    assert (view.allocatable["APU"], view.capacity["APU"], view.gpus) == (1, 2, (1, 1))
    assert (view[good]["type"], view.codes(bad)) == ("Rocket-1", ["read_failed"])
    assert daemon.metric("device_temperature_celsius", device=good) == 41.5
    assert daemon.metric("type_capacity", vendor="acme", type="Rocket-1") == 2

    def printed(*arguments):
        return run(host, *arguments, env=env).stdout

    assert "nodetally/apu-milli=1000" in printed("export", "kubernetes")
    assert "Name=apu Type=rocket-1 Count=2" in printed("export", "slurm")
    assert '"APU":1,' in printed("export", "ray")
    fit = json.loads(printed("fit", "--resource", "APU", "--json"))
    assert fit["env"] == {"ACME_VISIBLE_DEVICES": "0"}


@pytest.mark.parametrize(
    ("source", "name", "cause"),
    [
        ("import no_such_sdk", "acme", "No module named 'no_such_sdk'"),
        ("raise SystemExit(1)", "acme", "SystemExit"),
        ("VENDOR = object()", "acme", "not a nodetally_probes.api.Vendor"),
        (MODULE, "nvidia", "another vendor has this name"),
        (MODULE.replace('Model("Rocket-1")', 'Model("R", "16Gi")'), "acme", "each of models"),
        ("print('SDK 1.0'); VENDOR = None", "acme", "not a nodetally_probes.api.Vendor"),
        ("import ctypes; ctypes.string_at(0)", "acme", "ends the process with status -11"),
        ("import os; os._exit(0)", "acme", "ends the process with status 0"),
        pytest.param(
            "import time; time.sleep(600)", "acme", "more than 5s", marks=pytest.mark.long
        ),
    ],
    ids=["import", "exit", "type", "name", "model", "chatter", "crash", "os._exit", "hang"],
)
@pytest.mark.long
def test_a_broken_plugin_costs_only_itself(host, source, name, cause):
    host.add_nvidia(2)
    its_settings = [f"--set=expect.{name}=2", "--set=limits.APU=1"]
    result = run(host, "show", "--json", *its_settings, env=unpacked(host.folder, source, name))
    assert json.loads(result.stdout)["resources"]["allocatable"]["GPU"] == 2
    assert re.search(rf"the plug-in {name} .* is left out: .*{cause}", result.stderr)


def test_a_plugin_that_exits_in_its_read_costs_that_device(host):
    host.add_nvidia()
    good, bad = add_cards(host, 41500, "garbled")
    exits = (
        f"{MODULE}\nimport sys\nint = lambda text: 0 if text.strip().isdecimal() else sys.exit()"
    )

    view = View(json.loads(run(host, "show", "--json", env=unpacked(host.folder, exits)).stdout))

    assert (view.state("acme"), view.gpus, good in view.offered) == ("ok", (1, 1), True)
    assert "SystemExit" in view[bad]["reasons"][0]["message"]
