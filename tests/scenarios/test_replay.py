"""`nodetally replay` on files as people save and send them, and on files that mean harm."""

import gzip
import json
import re
import tempfile

import pytest

from rig.daemon import View
from rig.programs import REPOSITORY

FIXTURES = REPOSITORY / "tests/fixtures/recordings"
TEXT = (FIXTURES / "smi-power-brake.txt").read_text()
XML = (FIXTURES / "smi-remap-failed.xml").read_text()
DMESG = (FIXTURES / "dmesg-xid-79.log").read_text()
CAPTURE = gzip.decompress((FIXTURES / "capture-0.3.0.json.gz").read_bytes()).decode()
FIRST, SECOND, THIRD = "0000:18:00.0", "0000:2a:00.0", "0000:3b:00.0"
XID = "NVRM: Xid (PCI:0000:18:00): 119, pid=7, name=python, Timeout after 6s"
RULE = "_" * 44


@pytest.fixture
def replay(cli, tmp_path):
    def replay(content, *flags, dmesg=None):
        (file := tmp_path / "sent").write_bytes(
            content if type(content) is bytes else content.encode()
        )
        if dmesg is not None:
            (tmp_path / "log").write_text(dmesg)
            flags = (*flags, "--dmesg", tmp_path / "log")
        return cli("replay", file, *flags)

    return replay


@pytest.fixture
def view(replay):
    def view(content, *flags, **options):
        done = replay(content, "--json", *flags, **options)
        assert done.exit_code != 2, done.stderr
        return View(json.loads(done.stdout))

    return view


def changed(**parts):
    return json.dumps(json.loads(CAPTURE) | parts)


def test_a_snapshot_gives_its_values_and_says_what_it_is(replay, view):
    done, seen = replay(TEXT), view(TEXT)

    assert done.stdout.startswith(
        "A recording, not this host: nvidia-smi -q, of 2026-03-03T09:15:00"
    )
    assert "the kernel log; --dmesg adds one" in done.stdout.partition("cannot tell")[2]
    assert (done.exit_code, done.stderr, "No hardware" in done.stdout) == (0, "", False)
    assert (seen.codes(FIRST), seen.codes(SECOND), seen.gpus) == ([], ["power_brake"], (2, 2))
    readings = seen[FIRST]["readings"]
    assert (readings["power_watts"], readings["ecc_lifetime_corrected_errors"]) == (70.25, 42)
    assert seen.probes["nvidia"]["notes"] == []
    assert (seen[FIRST]["inforom_version"], readings["links_up"]) == ("G520.0200.00.05", None)


def test_flags_apply_and_nothing_of_this_host_does(host, cli, replay):
    host.add_nvidia(3)
    cli("cordon", FIRST)
    before = {file: file.read_bytes() for file in host.state_dir.iterdir()}
    opened = host.nvml.calls("init")
    env = {"NODETALLY_EXCLUDE": FIRST, "CUDA_VISIBLE_DEVICES": ""}

    done = cli("replay", FIXTURES / "smi-power-brake.txt", env=env, policy__power_brake="unhealthy")

    assert f"Verdict: faulty: {SECOND} unhealthy (power_brake)\n" in done.stdout
    assert (done.exit_code, "masked" in done.stdout, "exclude" in done.stdout) == (1, False, False)
    assert {file: file.read_bytes() for file in host.state_dir.iterdir()} == before
    assert host.nvml.calls("init") == opened


SAVED = {
    "CRLF and a BOM": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "prompts": lambda text: f"ada@gpu-17:~$ sudo command\n{text}ada@gpu-17:~$ exit\nlogout\n",
    "gzip": lambda text: gzip.compress(text.encode()),
    "Latin-1": lambda text: b"caf\xe9\n" + text.rstrip().encode(),
    "from a web page": lambda text: text.replace(" ", "\xa0"),
    "indented": lambda text: re.sub("(?m)^", "    ", text),
}


@pytest.mark.parametrize("clean", [TEXT, XML, DMESG], ids=["text", "xml", "dmesg"])
def test_a_file_as_people_save_it_gives_the_same_answer(view, clean):
    def answer(seen):
        return [(d["id"], d["verdict"], d["readings"], d["event_counts"]) for d in seen.devices]

    wanted = answer(view(clean))

    for how, saved in SAVED.items():
        assert answer(view(saved(clean))) == wanted, how


@pytest.mark.parametrize(
    ("start", "time"),
    [
        ("[91822.550107] ", None),
        ("[    4.550107] [ T1234] ", None),
        ("[Tue Mar  3 09:15:00 2026] ", "2026-03-03T09:15:00"),
        ("[Di Mär  3 09:15:00 2026] ", None),
        ("<4>[91822.550107] ", None),
        ("kern  :warn  : [91822.550107] ", None),
        ("kern  :warn  : 2026-03-03T09:15:00,550107+01:00 ", "2026-03-03T09:15:00"),
        ("\x1b[32m[Mar 3 09:15] \x1b[0m", None),
        ("Mar 03 09:15:00 gpu-17 kernel: ", None),
        ("Mar  3 09:15:00 gpu-17 kernel: [91822.550107] ", None),
        ("2026-03-03T09:15:00+0000 gpu-17 kernel: ", "2026-03-03T09:15:00"),
        ("[91822.550107] gpu-17 kernel: ", None),
        ("[91822.550107 <    0.000120>] ", None),
        ("1772529300.550107 gpu-17 kernel: ", None),
        ("мар. 03 09:15:00 gpu-17 kernel: ", None),
        ("", None),
    ],
)
def test_each_format_of_the_kernel_log_is_read(view, start, time):
    seen = view(f"{start}{XID}\n")

    assert (seen.verdict, seen.codes(FIRST)[0]) == ("faulty", "xid_119")
    assert seen.data["recording"]["time"] == time


@pytest.mark.parametrize(
    "log",
    [
        f"<12>[5.000000] {XID}",
        f"user  :warn  : [5.000000] {XID}",
        f"Mar 03 09:15:00 gpu-17 kernel: usb 1-1: new\nMar 03 09:15:01 gpu-17 sshd[9]: {XID}",
        f"Mar 03 09:15:00 gpu-17 kernel: {XID}\n-- Boot 0f3a --\nMar 03 09:20:00 gpu-17 kernel: x",
        f"[5.000000] {XID}\n[0.000000] Linux version 6.8.0",
        f"[5.000000] {XID}\n[9.000000] NVRM: loading NVIDIA UNIX x86_64 Kernel Module",
        f"Mar 03 09:15:00 gpu-17 kernel: [900.0] {XID}\nMar 03 09:20:00 gpu-17 kernel: [12.0] x",
        f"[5.000000] {XID.replace('119', '31')}",
    ],
    ids=[
        "-r",
        "--decode",
        "a program",
        "journal",
        "reboot",
        "reload",
        "grepped",
        "a job's own error",
    ],
)
def test_a_log_with_no_standing_fault_cannot_tell(replay, log):
    done = replay(log)

    assert (done.exit_code, "Verdict: unknown" in done.stdout) == (3, True)


def test_a_log_with_its_newest_line_first_is_turned_round(view):
    assert view("\n".join(reversed(DMESG.splitlines()))).codes(THIRD)[0] == "xid_79"


def test_a_grave_line_that_is_no_vendors_or_names_no_card_is_not_lost(view):
    pcie = (
        f"[5.0] nvidia {FIRST}: PCIe Bus Error: severity=Uncorrectable (Fatal), type=Inaccessible"
    )
    uvm = "[5.0] NVRM: uvm encountered global fatal error 0x60, requiring os reboot to recover."

    assert view(pcie).codes(FIRST)[0] == "pcie_fatal"
    assert "uvm encountered" in str(view(uvm).data["recording"]["cannot_tell"])


def test_of_several_runs_of_nvidia_smi_the_last_counts_also_if_it_failed(view, replay):
    lost = "$ nvidia-smi -q\nUnable to determine the device handle for GPU{}: Unknown Error\n"

    assert view(TEXT + lost.format(SECOND)).codes(SECOND) == ["lost"]
    assert view(f"{lost.format(THIRD)}$ nvidia-smi -q\n{TEXT}").gpus == (2, 2)
    assert "a later nvidia-smi" in replay(f"{TEXT}$ x\nFailed to initialize NVML: Unknown").stderr


def test_a_message_of_several_lines_is_read_as_one(view):
    log = (
        f"[9.100000] NVRM: The NVIDIA GPU {THIRD}\n"
        "           NVRM: (PCI ID: 10de:2330) installed in this system has\n"
        "           NVRM: fallen off the bus and is not responding to commands.\n"
    )

    assert view(log).codes(THIRD)[0] == "probe_failed"


def test_a_log_adds_the_card_that_a_snapshot_no_longer_lists(view):
    seen = view(TEXT, dmesg=DMESG + "[99000.1] NVRM: Xid (PCI:0000:4c:00): 13, pid=1, name=x, y\n")

    assert (seen.offered, seen.gpus, seen[THIRD]["verdict"]) == ({FIRST, SECOND}, (2, 3), "faulty")
    assert seen[FIRST]["event_counts"] == {"xid_13": 1}
    assert "reports no trouble" not in str(seen[THIRD]["reasons"])


def test_a_gpu_that_nvidia_smi_cannot_reach_is_lost(view):
    lost = "Unable to determine the device handle for GPU2: 0000:3B:00.0: Unknown Error\n"

    seen = view(lost + re.sub(r"(Attached GPUs +: )2", r"\g<1>3", TEXT))

    assert (seen.offered, seen.codes(THIRD)) == ({FIRST, SECOND}, ["lost"])


@pytest.mark.parametrize("smi", [TEXT, "No devices were found"], ids=["whole", "failed"])
def test_of_a_bug_report_only_the_last_boot_counts(view, smi):
    sections = [
        "Start of NVIDIA bug report log file.",
        f"journalctl -b -1:\nMar 01 09:15:00 gpu-17 kernel: {XID}",
        f"dmesg:\n\n{DMESG}",
        f"/usr/bin/nvidia-smi --query\n{smi}",
    ]

    seen = view(b"".join(gzip.compress(f"{RULE}\n\n{part}\n".encode()) for part in sections))

    assert ("xid_119" in seen.codes(FIRST), "xid_79" in seen.codes(THIRD)) == (False, True)
    assert (FIRST in seen.offered) == (smi == TEXT)


REFUSED = {
    "it is empty": "\n",
    "is not a capture, the output of": "Dear support,\nthe GPU is broken.\n",
    "not text in UTF-8": TEXT.encode("utf-16"),
    "cut short, within the GPU 0000:2a:00.0": TEXT[:-300],
    "describes 1 of 2 GPUs": TEXT.partition("GPU 00000000:2A")[0],
    "-x` is cut short": XML[:-200],
    "not well-formed": XML.replace("A100", "&big;").replace('.dtd"', '.dtd" [<!ENTITY big "x">]'),
    "nvidia-smi had failed": "Failed to initialize NVML: Driver/library version mismatch",
    "its gzip data ends early": gzip.compress(CAPTURE.encode())[:-100],
    "its JSON is cut short": CAPTURE[:-100],
    "not from `nodetally capture`": '{"resources": {}}',
    "upgrade nodetally": changed(format=2),
    "damaged at polls.0": changed(polls=[{"at": "noon"}]),
    "is damaged: KeyError": changed(calls=[{"answer": 1}]),
    "over 200,000 paths": changed(
        files=[dict(at=0, path="a", sight="names", value=["b"] * 200_001)]
    ),
    "larger than 128 MiB": gzip.compress(b" " * 2**20) * 4096,
}


@pytest.mark.parametrize("cause", REFUSED)
def test_a_file_that_cannot_be_used_is_refused_with_the_cause(replay, cause):
    done = replay(REFUSED[cause])

    assert (done.exit_code, done.stdout) == (2, "")
    assert cause in done.stderr


def test_a_wrong_file_for_the_log_is_named(replay):
    for other in (TEXT, "2026-03-03T09:15:00Z INFO starting training"):
        assert "log: it is not a kernel log" in replay(XML, dmesg=other).stderr


def test_nothing_in_a_capture_is_run_loaded_or_written_outside(replay, tmp_path, monkeypatch):
    (outside := tmp_path / "outside").mkdir()
    (outside / "kept").write_text("MemTotal: 1234567 kB")
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(temporary))
    climb, capture = f"../../../../../../../../../../..{outside}", json.loads(CAPTURE)

    def files(*sightings):
        more = [dict(at=capture["began"], path=p, sight=s, value=v) for p, s, v in sightings]
        return {"files": more + [f for f in capture["files"] if f["path"] != "proc/meminfo"]}

    settings = {
        "checks": {"x": {"command": ["touch", f"{outside}/run"]}},
        "feature_file": f"{outside}/features",
        "state_dir": str(outside),
        "host_root": str(outside),
    }
    (outside.parent / "site").mkdir()
    (outside.parent / "site/sitecustomize.py").write_text(f"open('{outside}/loaded', 'w')")
    attempts = [
        files((f"{climb}/new", "text", "x")),
        files((f"{outside}/new", "text", "x")),
        files(("a", "link", str(outside)), ("a/new", "text", "x"), ("a", "names", [])),
        files(("a", "link", climb), ("a/kept", "absent", None)),
        files(("a", "names", [f"{climb}/new"])),
        files(("proc/meminfo", "link", f"{outside}/kept")),
        files(
            ("a/b/up", "link", "../.."), ("proc/meminfo", "link", "../a/b/up/../../../outside/kept")
        ),
        {"state": {f"{climb}/new": {}}},
        {"settings": settings, "variables": {"PYTHONPATH": f"{tmp_path}/site"}},
    ]

    for attempt in attempts:
        assert "1264196608" not in replay(changed(**attempt), "--json").output

    assert ([file.name for file in outside.iterdir()], list(temporary.iterdir())) == (["kept"], [])


def test_a_recordings_text_stays_text_on_the_terminal(replay):
    done = replay(changed(untold=["\x1b[2J[bold]x"], version="\x1b[2J"))

    assert ("\x1b" in done.output, r"\x1b[2J[bold]x" in done.stdout) == (False, True)


def test_a_setting_of_a_later_release_costs_only_itself(view):
    settings = json.loads(CAPTURE)["settings"] | {"policy": {"newer": "ignore"}, "newest": 1}

    seen = view(changed(settings=settings, newest=[]))

    assert (seen.verdict, seen.resources["node"]) == ("faulty", settings["node"])
    assert "the setting policy" in seen.data["recording"]["cannot_tell"][0]
