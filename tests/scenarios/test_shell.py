"""The commands as a shell meets them."""

import json
import shlex

import pytest
import typer

from nodetally.cli import app
from rig.daemon import run
from rig.programs import output, program


def test_fit_gives_assignments_for_eval_and_none_if_it_does_not_fit(host, cli):
    gpus = host.add_nvidia(2)

    fits, too_many = (cli("fit", "--count", count, "--format", "env") for count in (2, 3))

    seen = output("sh", "-c", 'eval "$1"; printenv CUDA_VISIBLE_DEVICES', "sh", fits.stdout)
    assert seen.strip().split(",") == [gpu.uuid for gpu in gpus]
    assert (too_many.exit_code, too_many.stdout) == (1, "")


@pytest.mark.parametrize(
    ("typed", "offered"), [("unc", "uncordon"), ("cordon --ow", "--owner"), ("slurm pro", "prolog")]
)
def test_completion(host, typed, offered):
    asking = {"COMP_WORDS": f"nodetally {typed}", "COMP_CWORD": str(len(typed.split()))}
    asking["_NODETALLY_COMPLETE"] = "complete_bash"

    assert run(host, env=asking, command=[program("nodetally")]).stdout.split() == [offered]


@pytest.mark.parametrize("command", ["", "show", "check", "export ray"])
def test_help_shows_no_type_for_a_switch(cli, command):
    text = cli(*command.split(), "--help").stdout

    assert "--help" in text and "<bool>" not in text


def every_command():
    root = typer.main.get_command(app)
    root.make_context("nodetally", [], resilient_parsing=True)
    for name, command in root.commands.items():
        yield [name], command
        yield from (
            ([name, word], below) for word, below in getattr(command, "commands", {}).items()
        )


def test_each_commands_help_has_an_example_that_it_accepts(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("nvidia-smi-q.txt", "dmesg.txt"):
        (tmp_path / name).touch()
    for words, command in every_command():
        _, *example = shlex.split(command.epilog.split("`")[1].partition(">")[0])
        assert example[: len(words)] == words
        if not hasattr(command, "commands"):
            command.make_context("nodetally", example[len(words) :]).close()

    assert "Example: nodetally cordon 0000" in cli("cordon", "--help").stdout
    assert ["--host-root" in cli(name, "--help").stdout for name in ("cordon", "serve")] == [
        False,
        True,
    ]


@pytest.mark.parametrize(
    ("word", "hint"),
    [("status", "show"), ("drain", "cordon"), ("version", "--version"), ("help", "--help")],
)
def test_another_programs_word_gets_a_hint(cli, word, hint):
    result = cli(word, env={"COLUMNS": "200"})

    assert (result.exit_code, f"`nodetally {hint}`" in result.stderr) == (2, True)


def test_a_device_file_names_its_card(host, cli):
    *_, gpu = host.add_nvidia(4)
    gpu.split({0: "1g.10gb"})

    assert json.loads(cli("show", "/dev/nvidia3", "--json").stdout)["id"] == gpu.id
    assert cli("events", "/dev/nvidia3", "--since", "1w").exit_code == 0
    assert cli("show", "/dev/nvidia4").exit_code == 2


@pytest.mark.parametrize("whole_node", [False, True])
def test_check_stays_one_short_line_under_many_cordons(host, serve, cli, whole_node):
    gpus = host.add_nvidia(8)
    serve().settled()
    for number, gpu in enumerate(gpus):
        cli(
            "cordon", *([] if whole_node else [gpu.id]), "--owner", number, "--reason", "long " * 99
        )

    result = cli("check")

    assert (result.exit_code, result.stdout.count("\n"), len(result.stdout) < 200) == (1, 1, True)


@pytest.mark.parametrize(
    ("text", "status", "words"),
    [
        ('[policy]\nxid74 = "unhealthy"', 2, "did you mean xid_74?"),
        ('[policy]\nxids = "unhealthy"', 2, "write xid_ and its number"),
        ('exclude = ["1654922001234"]', 2, "may be a serial"),
        ('exclude = ["3"]', 2, "is an index"),
        ('tls_cert_file = "/etc/passwd"', 2, "set tls_key_file"),
        ('[labels]\nrack = "r1"\nprocesses = true', 0, "move it above the first [table]"),
        ('[labels]\nnode = "a"', 0, "nodetally: the settings are valid"),
    ],
)
def test_a_slip_in_the_settings_is_named(host, cli, text, status, words):
    (file := host.folder / "config.toml").write_text(text)

    result = cli("check-config", "--config", file)

    assert (result.exit_code, words in result.stderr.splitlines()[0]) == (status, True)


def test_a_wait_can_overlook_one_owners_cordon_and_nothing_else(host, serve, cli):
    gpu, _ = host.add_nvidia(2)
    (daemon := serve()).settled()
    cli("cordon", "--owner=upgrade")

    def status(*words):
        return cli("wait", "--for=healthy", "--timeout=300ms", *words).exit_code

    assert cli("wait", "--for=healthy", "--owner=upgrade").exit_code == 0
    assert (status() != 0, status("--owner=another") != 0, status("--owner=")) == (True, True, 2)
    cli("cordon", gpu.id)
    assert status("--owner=upgrade") != 0
    cli("uncordon", gpu.id)
    gpu.set(field230=1)
    daemon.until(lambda view: view.verdict == "faulty")
    assert status("--owner=upgrade") != 0


def test_a_pause_warns_before_it_runs_out(host, serve, cli):
    host.add_nvidia()
    (daemon := serve()).settled()
    cli("pause", "--for=1h")
    assert daemon.view().data["warnings"] == []

    cli("pause", "--for=3s")

    daemon.until(lambda view: view.state() == "ok" and not view.data["warnings"])
    story = [event["state"] for event in daemon.events() if event["kind"] in ("node", "warning")]
    assert (story[-2:], "the pause ends at" in daemon.log) == (["warning", "resumed"], True)


def test_a_wait_for_idle_waits_for_jobs_and_not_for_a_dead_gpu(host, serve, cli):
    busy, lost = host.add_nvidia(2)
    busy.set(processes="77:1024")
    lost.fail(15)
    serve().settled()

    refusal = cli("wait", "--for=idle", "--timeout=1s")
    busy.set(processes=None)

    assert (refusal.exit_code, f"in use: {busy.id}" in refusal.stderr) == (1, True)
    assert cli("wait", "--for=idle").exit_code == 0


def test_doctor_never_advises_lifting_another_owners_cordon(host, cli):
    host.add_nvidia()
    cli("cordon", "--owner=upgrade", "--reason=new driver")

    findings = json.loads(cli("doctor", "--json").stdout)["findings"]

    (problem,) = (finding for finding in findings if finding["level"] == "problem")
    assert problem["next_step"].endswith("`nodetally uncordon --owner=upgrade`.")
