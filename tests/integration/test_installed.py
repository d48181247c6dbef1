"""nodetally as a user gets it: installed outside the checkout, and scraped by a real Prometheus."""

import json
import shutil

import pytest

from rig.daemon import run
from rig.programs import REPOSITORY, job, output, program, prometheus
from rig.wheels import install, wheel


def git_url(folder):
    """A repository of the working tree as it is now, committed or not."""
    git = program("git")
    for name in output(git, "ls-files", "-co", "--exclude-standard", cwd=REPOSITORY).splitlines():
        if (REPOSITORY / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(REPOSITORY / name, folder / name)
    author = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], [*author, "commit", "-m", "copy"]):
        output(git, *step, cwd=folder)
    return f"git+file://{folder}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_daemon_tells_prometheus_of_ten_gpus(host, serve, tmp_path, source):
    program("prometheus")
    command = install(tmp_path / "venv", source(tmp_path / "source"))
    installed = {"command": command, "cwd": tmp_path}
    gpus = host.add_nvidia(8, field91=18, throttle=1)
    host.add_metax(2)

    shown = json.loads(run(host, "show", "--json", **installed).stdout)
    daemon = serve(**installed)
    daemon.settled()
    gpus[0].announce(13)
    daemon.until(lambda view: view[gpus[0]]["event_counts"])

    assert shown["resources"]["allocatable"]["GPU"] == 10
    output(program("promtool"), "check", "metrics", input=daemon.get("/metrics").text)
    with prometheus(tmp_path, job(daemon.port)) as server:
        assert server.values('nodetally_resource_allocatable{resource="GPU"}') == [10]
        assert server.values("count(nodetally_device_temperature_celsius)") == [10]
