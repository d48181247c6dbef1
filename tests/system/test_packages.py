"""The packages in a root with glibc 2.17 and BusyBox: no Python, no systemd and no network."""

import json
import os
import re
import shutil
import subprocess
import tarfile
import zipfile

import pytest

from nodetally import __version__
from rig.certificates import issue, key_of
from rig.daemon import run
from rig.host import Host
from rig.libraries import FILES, SOURCES
from rig.packages import DIST, package
from rig.programs import REPOSITORY, lacking, output, program

SYSROOT = REPOSITORY / "build/glibc-2.17"
APPLETS = [
    "sh",
    "readlink",
    "env",
    "cp",
    "ln",
    "mkdir",
    "mv",
    "rm",
    "touch",
    "cat",
    "grep",
    "chmod",
]
ENTER = 'mount --rbind /dev "$0/dev" && mount -t proc none "$0/proc" && exec chroot "$0" "$@"'


def old_root(root):
    if not SYSROOT.exists():
        lacking(SYSROOT)
    shutil.copytree(SYSROOT / "lib64", root / "lib64", symlinks=True, ignore=unused)
    for name in ("bin", "dev", "proc", "tmp", "etc"):
        (root / name).mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/:/bin/sh\n")
    shutil.copy(program("busybox"), root / "bin")
    for name in APPLETS:
        (root / "bin" / name).symlink_to("busybox")
    return root


def unused(_, names):
    return [name for name in names if name.endswith(".a") or name in ("gconv", "locale")]


def inside(root, *command):
    return [program("unshare"), "--mount", "sh", "-c", ENTER, str(root), *map(str, command)]


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The tarball is away from /opt, below a name with a space, and is called through a link."""
    if not os.environ.get("TESTS_ARE_ISOLATED"):
        lacking("a network namespace")
    root = old_root(tmp_path_factory.mktemp("root"))
    (root / "my tools").mkdir()
    output("tar", "-xf", package(".tar.gz"), "-C", root / "my tools")
    (root / "bin/nodetally").symlink_to("../my tools/nodetally/bin/nodetally")
    # The working folder must not be on the import path.
    (root / "typer.py").write_text("raise ImportError")
    # So that a path into the root means the same inside it.
    (same := root / root.relative_to("/")).parent.mkdir(parents=True)
    same.symlink_to("/")
    for name, file in FILES.items():
        old = [f"--sysroot={SYSROOT}", f"-B{SYSROOT}/usr/lib64", f"-L{SYSROOT}/usr/lib64"]
        flags = ["-shared", "-fPIC", "-pthread", "-w", f"-Wl,-soname,{file}"]
        output("cc", *old, *flags, "-o", root / file, SOURCES / f"{name}.c", "-ldl")
    return root


@pytest.fixture
def host(root, request):
    host = Host(root / "hosts" / re.sub(r"\W", "_", request.node.name))
    host.add_nvidia(4)
    host.add_metax(2)
    for library in (host.nvml, host.mxsml):
        shutil.copy(root / library.file.name, library.file)
    return host


@pytest.fixture
def command(root):
    unset = ["-u", "SSL_CERT_FILE", "-u", "SSL_CERT_DIR"]
    return inside(root, "/bin/env", *unset, "PATH=/bin", "nodetally")


def test_the_tarball_serves_the_map_and_finds_metaxs_sdk(root, host, serve, command):
    (sdk := root / "opt/maca/share/mxsml").mkdir(parents=True)
    with zipfile.ZipFile(sdk / "pymxsml-2.2.10-py3-none-any.whl", "w") as wheel:
        wheel.writestr("pymxsml/__init__.py", "")
        wheel.write(SOURCES / "pymxsml/mxsml_extension.py", "pymxsml/mxsml_extension.py")

    # The variables are those of a shell that is set up for another Python.
    daemon = serve(command=command, env={"PYTHONHOME": "/conda", "PYTHONPATH": "/conda/lib"})
    view = daemon.until(lambda view: view.gpus == (6, 6))

    assert {device["type"] for device in view.devices} == {"H100", "MXC500"}
    assert host.mxsml.calls("package")
    assert daemon.metric("resource_allocatable", resource="GPU") == 6
    assert daemon.get("/").status_code == 200
    assert run(host, "check", "--url", daemon.url, command=command).returncode == 0


@pytest.mark.parametrize(
    "bundle", ["etc/ssl/certs/ca-certificates.crt", "etc/pki/tls/certs/ca-bundle.crt"]
)
def test_it_trusts_the_hosts_authorities_and_no_other(root, host, serve, command, bundle):
    ca, other = issue(host.folder, "ca"), issue(host.folder, "other")
    server = issue(host.folder, "server", ca, "IP:127.0.0.1")
    daemon = serve(command=command, tls_cert_file=server, tls_key_file=key_of(server))
    daemon.until(lambda view: view.gpus == (6, 6))
    (root / bundle).parent.mkdir(parents=True)

    statuses = []
    for trusted in (other, ca):
        shutil.copy(trusted, root / bundle)
        statuses.append(run(host, "check", "--url", daemon.url, command=command).returncode)
    (root / bundle).unlink()

    assert statuses == [3, 0]


def test_ray_start_runs_the_users_ray_with_no_variable_of_the_bundles(root, host):
    (ray := host.folder / "ray").write_text('#!/bin/sh\necho "$@"\nexec /bin/env\n')
    ray.chmod(0o755)
    mine = {"PATH": f"{host.folder}:/bin:/usr/bin:/usr/sbin", "PYTHONPATH": "/mine"}

    started = run(host, "ray-start", "--type=H100", env=mine, command=inside(root, "nodetally"))

    arguments, *lines = started.stdout.splitlines()
    assert arguments.startswith("start") and "--num-gpus=4" in arguments
    added = [line for line in lines if line.partition("=")[0] not in host.environment()]
    assert [line for line in added if re.match("PYTHON|.*SSL", line)] == ["PYTHONPATH=/mine"]
    assert "my tools" not in started.stdout


def test_every_command_loads_and_kubernetes_says_what_to_use(host, command):
    assert "ray-start" in run(host, "--help", command=command).stdout
    assert json.loads(run(host, "doctor", "--json", command=command).stdout)

    refused = run(host, "kubernetes", command=command)

    assert refused.returncode == 2 and "use the container image" in refused.stderr


def test_a_plug_in_is_found_outside_the_bundle(root, host, command):
    (about := root / "usr/local/lib/nodetally/acme-1.dist-info").mkdir(parents=True)
    (about / "METADATA").write_text("Name: acme\nVersion: 1\n")
    (about / "entry_points.txt").write_text("[nodetally.probes]\nacme = nodetally_acme:VENDOR\n")
    manual = (REPOSITORY / "docs/vendors.md").read_text()
    source = re.search(r'```python\n("""nodetally_acme.*?)```', manual, re.DOTALL)[1]
    about.with_name("nodetally_acme.py").write_text(source)

    shown = run(host, "show", "--json", command=command).stdout
    shutil.rmtree(about.parent)

    assert "acme" in [probe["name"] for probe in json.loads(shown)["probes"]]


def test_the_bundle_names_no_build_folder_and_has_its_licences():
    with tarfile.open(package(".tar.gz")) as archive:
        members = archive.getmembers()
        files = {m.name: archive.extractfile(m).read() for m in members if m.isfile()}

    assert {member.name.partition("/")[0] for member in members} == {"nodetally"}
    assert [m.name for m in members if m.uid] == []
    # A symbolic link always has every mode bit, and Linux ignores them.
    assert [m.name for m in members if not m.issym() and m.mode & 0o026 != 0o004] == []
    assert [name for name, content in files.items() if b"build/packaging" in content] == []
    assert b'OPENSSLDIR: "/nonexistent/ssl"' in files["nodetally/python/lib/libcrypto.so.3"]
    licensed = set(re.findall(r"share/licenses/([^/\n]+)/", "\n".join(files)))
    assert licensed >= {"python", "openssl", "libgcc", "libuv", "uvloop", "nvidia-ml-py"}
    assert output("sha256sum", "-c", "SHA256SUMS", cwd=DIST).count(": OK") == 3


@pytest.mark.parametrize("kind", [".deb", ".rpm"])
def test_a_package_takes_over_from_install_and_is_removed(tmp_path, kind):
    root = old_root(tmp_path / "root")
    if kind == ".deb":
        (root / "var/lib/dpkg").mkdir(parents=True)
        tool = [program("dpkg"), f"--root={root}", f"--log={tmp_path}/log", "--force-depends"]
        install, remove = [*tool, "-i"], [*tool, "-r"]
    else:
        tool = [program("rpm"), f"--root={root}", "--dbpath=/var/lib/rpm", "--nodeps"]
        install, remove = [*tool, "-U", "--replacepkgs"], [*tool, "-e"]
    unit, settings = "etc/systemd/system/nodetally.service", "etc/nodetally/config.toml"
    earlier = [unit, settings, "etc/sysusers.d/nodetally.conf", "opt/nodetally/pyvenv.cfg"]
    for name in earlier:
        (root / name).parent.mkdir(parents=True)
        (root / name).write_text("# earlier\n")

    output(*install, package(kind))
    assert output(*inside(root, "/usr/bin/nodetally", "--version")).split()[1] == __version__
    assert not (root / unit).exists()
    assert (root / "usr/lib/systemd/system/nodetally-ray.service").exists()

    # As after `systemctl edit --full`.
    (root / unit).write_text("# mine\n")
    output(*install, package(kind))
    output(*remove, "nodetally")

    assert [(root / name).read_text() for name in (unit, settings)] == ["# mine\n", "# earlier\n"]
    assert [path.name for path in (root / "opt/nodetally").iterdir()] == ["pyvenv.cfg"]
    assert subprocess.run(inside(root, "/usr/bin/nodetally"), capture_output=True).returncode == 127

    # On a node of Slurm's, a prolog that had gone would drain it at the next job.
    prolog = "/opt/nodetally/share/nodetally/slurm-prolog"
    (root / "etc/slurm").mkdir()
    (root / "etc/slurm/slurm.conf").write_text(f"Prolog={prolog}\n")
    for _ in ("removed", "installed over what was left"):
        output(*install, package(kind))
        assert "nodetally slurm prolog" in (root / prolog[1:]).read_text()
        output(*remove, "nodetally")
        assert subprocess.run(inside(root, prolog)).returncode == 0


def test_the_manual_is_carried_and_its_links_lead_somewhere(root):
    manual = root / "my tools/nodetally/share/doc"
    pages = [*manual.glob("*.md"), *(manual / "docs").rglob("*.md")]
    links = [
        page.parent / target
        for page in pages
        for target in re.findall(r"\]\(([\w./-]+)[#)]", page.read_text())
    ]
    alerts = re.findall(r"runbook_url: (\S+)#", (manual / "config/rules.yml").read_text())

    assert alerts and len(links) > 100
    assert [file for file in (*links, *(manual / url for url in alerts)) if not file.exists()] == []
