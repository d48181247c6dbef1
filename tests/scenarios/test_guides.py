"""Each guide's commands, run as printed against a fake host. Their output must be as shown."""

import re
import subprocess
import textwrap

import pytest

from rig.ports import Port
from rig.programs import REPOSITORY
from rig.repair import until_fails

pytestmark = pytest.mark.long

GUIDES = REPOSITORY / "docs/guides"
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+Z)?")
_RESTART = "sudo systemctl restart nodetally"


def plain(text):
    """The lines of an output, without its times and the widths of its columns."""
    return [" ".join(line.split()) for line in _TIME.sub("TIME", text).splitlines() if line.strip()]


def steps_of(name):
    """Each command of a guide's `console` blocks, with the lines that follow it."""
    blocks = re.findall(r"```console\n(.*?)```", (GUIDES / f"{name}.md").read_text(), re.DOTALL)
    for step in re.split(r"(?m)^\$ ", "".join(map(textwrap.dedent, blocks)))[1:]:
        command, _, shown = step.partition("\n")
        yield command, plain(shown)


class Operator:
    """Types a guide's commands. The test plays the hardware and systemd."""

    def __init__(self, host, serve, smi, name):
        self.host, self._serve, self.daemon, self.settings = host, serve, None, {}
        self.steps, self._config = list(steps_of(name)), host.folder / "config.toml"
        self._config.write_text((REPOSITORY / "config/config.toml").read_text())
        self._env = {"NODETALLY_CONFIG": str(self._config), "NODETALLY_INTERVAL": "100ms"}
        self._shell_env = host.environment(**self._env, **smi.env, COLUMNS="500")

    def restart(self):
        if self.daemon:
            self.daemon.stop()
        self.daemon = self._serve(env=self._env, **self.settings)
        self.daemon.after_polls(2)
        return self.daemon

    def types(self, up_to=None):
        """The commands before the next one that has these words; or all that are left."""
        while self.steps and not (up_to and up_to in self.steps[0][0]):
            self._type(*self.steps.pop(0))
        assert bool(self.steps) == bool(up_to)

    def _type(self, command, shown):
        if command == _RESTART:
            self.restart()
            return
        line = command.replace("sudo ", "").replace("/etc/nodetally/config.toml", str(self._config))
        options = dict(env=self._shell_env, cwd=self.host.folder, timeout=90, text=True)
        result = subprocess.run(
            ["sh", "-c", line], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, **options
        )
        tells_of_fault = any(text.startswith(("FAIL", "Verdict: faulty")) for text in shown)
        assert result.returncode == (1 if tells_of_fault and " show" not in line else 0), result
        printed = iter(plain(result.stdout))
        for text in (text for text in shown if text != "..."):
            pattern = ".*".join(map(re.escape, text.split("...")))
            assert any(re.fullmatch(pattern, got) for got in printed), (text, result.stdout)


@pytest.fixture
def gpus(host):
    made = dict(vbios="96.00.99.00.01", part_number="692-2G520-0200-000", inforom="G520.0200.00.05")
    cards = host.add_nvidia(4, persistence=1, ecc_mode=1, field91=18, fabric_state=3, **made)
    for number, card in enumerate(cards):
        card.set(serial=f"165492200123{number}")
    Port(host, "mlx5_0")
    host.install_cuda()
    return cards


@pytest.fixture
def operator(host, serve, smi, gpus, request):
    """The guide is the one that the test is named after."""
    typist = Operator(host, serve, smi, request.node.name.removeprefix("test_").replace("_", "-"))
    yield typist
    assert typist.steps == []


def test_try_it(operator):
    operator.types(up_to="wait")
    operator.restart()
    operator.types()


def test_trial(operator, gpus):
    operator.restart()
    operator.types(up_to="events")
    until_fails(operator.daemon, gpus[1])
    operator.types()


def test_roll_out(operator):
    operator.restart()
    operator.types()


def test_failed_gpu(operator, gpus):
    until_fails(operator.restart(), gpus[1])
    operator.types()


def test_slow_job(operator, host, gpus):
    operator.settings = dict(processes=True, slow_after="500ms")
    host.add_process(77, "0::/system.slice/slurmstepd.scope/job_4711/step_0")
    for gpu in gpus:
        gpu.set(load=99, power_mw=630_000, processes="77:1024")
    gpus[2].set(throttle=0x4, clock1=1200, power_limit_mw=350_000, power_mw=349_000)
    operator.restart().until(lambda view: view.codes(gpus[2]))
    operator.types()


def test_driver_upgrade(operator, host):
    operator.restart()
    operator.types(up_to="resume")
    assert operator.daemon.workers() == []
    host.nvml.set(driver="590.44.01")
    operator.types()


def test_new_nodes(operator, gpus):
    operator.restart()
    operator.types(up_to="cordon")
    gpus[3].set(vbios="96.00.74.00.01")
    operator.types(up_to="wc -l")
    gpus[3].set(vbios="96.00.99.00.01")
    operator.restart()
    operator.types()


def test_send_back(operator, host, gpus):
    gpus[3].set(remap_failed=1)
    operator.restart()
    operator.types(up_to="events")
    operator.daemon.stop()
    host.reboot()
    gpus[3].set(uuid=host.new_uuid("GPU"), serial="1654922009999", remap_failed=0)
    operator.restart()
    operator.types()


def test_wrong_answer(operator, gpus):
    gpus[1].set(field230=1)
    operator.restart()
    operator.types()


def test_every_guide_is_run():
    names = {f"test_{page.stem.replace('-', '_')}" for page in GUIDES.glob("*.md")}

    assert names and names <= globals().keys()
