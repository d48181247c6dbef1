"""Builds the .deb, the .rpm and the tarball: `packages.py [ARCHITECTURE]...`, or for all."""

import hashlib
import os
import shutil
import sys
from pathlib import Path

from bundle import COMPLETIONS, assemble, copy
from downloads import HERE, NATIVE, PINS, REPOSITORY, SUMMARY, WORK, run

_MOST_BYTES = 30_000_000
_DEBIAN_NAMES = {"x86_64": "amd64", "aarch64": "arm64"}
_DESCRIPTION = "It has its own Python, and needs no network."
# Higher levels save a tenth of the size, and take four times as long.
_XZ_LEVEL = 2


def build(arch: str) -> None:
    """Write one architecture's packages and their checksums."""
    shutil.rmtree(stage := WORK / "stage", ignore_errors=True)
    root = stage / "root"
    version = assemble(arch, root / "opt/nodetally")
    _add_system_files(root)
    built = [make(root, arch, version) for make in (_tarball, _rpm, _deb)]

    dist = REPOSITORY / "dist" / ("" if arch == NATIVE else arch)
    dist.mkdir(parents=True, exist_ok=True)
    # Earlier versions would match `nodetally*.deb` as well.
    for ending in ("deb", "rpm", f"linux-{arch}.tar.gz"):
        for old in dist.glob(f"nodetally*{ending}"):
            old.unlink()
    sums = []
    for file in built:
        content = file.read_bytes()
        if len(content) > _MOST_BYTES:
            raise SystemExit(f"{file} has {len(content):,} bytes, which is over {_MOST_BYTES:,}")
        sums.append(f"{hashlib.sha256(content).hexdigest()}  {file.name}\n")
        print(f"{len(content) / 1e6:.1f} MB  {shutil.move(file, dist)}")
    (dist / "SHA256SUMS").write_text("".join(sums))
    shutil.rmtree(stage)


def _add_system_files(root: Path) -> None:
    """What the .deb and the .rpm have outside /opt."""
    share = root / "opt/nodetally/share"
    for unit in share.glob("nodetally/*.service"):
        copy(unit, root / "usr/lib/systemd/system" / unit.name)
    copy(share / "nodetally/nodetally.sysusers", root / "usr/lib/sysusers.d/nodetally.conf")
    for name in COMPLETIONS.values():
        copy(share / name, root / "usr/share" / name)
    (root / "usr/share/doc/nodetally").mkdir(parents=True)
    (root / "usr/share/doc/nodetally/manual").symlink_to("/opt/nodetally/share/doc")
    (root / "usr/bin").mkdir()
    (root / "usr/bin/nodetally").symlink_to("/opt/nodetally/bin/nodetally")


def _script(call: str) -> str:
    """A package manager's script: the shared functions, and the line that picks one."""
    return f"{(HERE / 'hooks.sh').read_text()}\n{call}\n"


def _tarball(root: Path, arch: str, version: str) -> Path:
    file = root.with_name(f"nodetally-{version}-linux-{arch}.tar.gz")
    as_root = ["--owner=root:0", "--group=root:0"]
    run("tar", "-czf", file, "--sort=name", *as_root, "-C", root / "opt", "nodetally")
    return file


def _rpm(root: Path, arch: str, version: str) -> Path:
    outside = sorted(f for f in root.glob("usr/**/*") if f.is_symlink() or f.is_file())
    spec = (
        (HERE / "rpm.spec")
        .read_text()
        .format(
            version=version,
            summary=SUMMARY,
            description=_DESCRIPTION,
            root=root,
            xz_level=_XZ_LEVEL,
            files="\n".join(f"/{file.relative_to(root)}" for file in outside),
            # The argument counts the versions that will be left.
            post=_script("set_up").replace("%", "%%"),
            preun=_script('[ "$1" != 0 ] || take_down').replace("%", "%%"),
            postun=_script('[ "$1" != 0 ] || after_removal\nreload_units').replace("%", "%%"),
        )
    )
    (top := root.with_name("rpm")).mkdir()
    (top / "spec").write_text(spec)
    run("rpmbuild", "--quiet", "-bb", "--target", arch, "--define", f"_topdir {top}", top / "spec")
    return next(top.rglob("*.rpm"))


def _deb(root: Path, arch: str, version: str) -> Path:
    file = root.with_name(f"nodetally_{version}_{_DEBIAN_NAMES[arch]}.deb")
    # Debian's zsh does not look in /usr/share/zsh/site-functions.
    (root / "usr/share/zsh/site-functions").rename(root / "usr/share/zsh/vendor-completions")
    copy(root / "opt/nodetally/share/doc/LICENSE", root / "usr/share/doc/nodetally/copyright")
    control = (
        (HERE / "deb.control")
        .read_text()
        .format(
            version=version,
            summary=SUMMARY,
            description=_DESCRIPTION,
            arch=_DEBIAN_NAMES[arch],
            kibibytes=run("du", "-sk", root).split()[0],
        )
    )
    (folder := root / "DEBIAN").mkdir()
    (folder / "control").write_text(control)
    for name, call in {
        "postinst": 'case "$1" in configure | abort-remove) set_up ;; esac',
        "prerm": '[ "$1" != remove ] || take_down',
        "postrm": 'case "$1" in remove) after_removal ;; purge) purge ;; esac\nreload_units',
    }.items():
        (folder / name).write_text("#!/bin/sh\n" + _script(call))
        (folder / name).chmod(0o755)
    run("dpkg-deb", "--root-owner-group", "-Zxz", f"-z{_XZ_LEVEL}", "--build", root, file)
    return file


def main() -> None:
    """Build for the architectures that are named."""
    architectures = sys.argv[1:] or list(PINS["python"])
    if not {NATIVE, *architectures} <= PINS["python"].keys():
        raise SystemExit(f"packages are built on and for: {', '.join(PINS['python'])}")
    if lacking := [p for p in ("micromamba", "dpkg-deb", "rpmbuild") if not shutil.which(p)]:
        raise SystemExit(f"the build needs {', '.join(lacking)}")
    os.umask(0o022)
    for arch in architectures:
        build(arch)


if __name__ == "__main__":
    main()
