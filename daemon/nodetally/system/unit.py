"""Installing and removing the systemd service, from the files that the wheel or bundle carries."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from nodetally.api import CannotTellError, RefusedError
from nodetally.system.files import replace_file

_UNIT = "etc/systemd/system/nodetally.service"
_REPAIR_UNIT = "etc/systemd/system/nodetally-repair.service"
_PACKAGED_UNIT = "usr/lib/systemd/system/nodetally.service"
_USER = "etc/sysusers.d/nodetally.conf"
_SETTINGS = "etc/nodetally/config.toml"
_STATE = "var/lib/nodetally"
_LINK = "usr/local/bin/nodetally"
# The program's path in the unit as shipped.
_SHIPPED_PROGRAM = "/opt/nodetally/bin/nodetally"


def install_service(root: Path) -> str:
    """Set the service up below `root`, and start it if that is this host. Says what was done."""
    program, live = _installed("bin/nodetally"), _is_live(root)
    hidden = live and re.match(r"/(home|root|tmp|var/tmp|run/user)/", str(program))
    if hidden or not re.fullmatch(r"[\w/.+-]+", str(program)):
        raise RefusedError(f"the service could not run {program}; install to /opt/nodetally")
    # The .deb and the .rpm bring their own unit, which a copy in /etc would hide.
    in_place = program.resolve() == Path(_SHIPPED_PROGRAM).resolve()
    packaged = in_place and (root / _PACKAGED_UNIT).exists()
    with _changing(root):
        if not packaged:
            for unit in (root / _UNIT, root / _REPAIR_UNIT):
                _write(unit, _shipped(unit.name).replace(_SHIPPED_PROGRAM, str(program)))
            _write(root / _USER, _shipped("nodetally.sysusers"))
            _link(root / _LINK, program)
        if not os.path.lexists(root / _SETTINGS):
            _write(root / _SETTINGS, _shipped("config.toml"))
    if live:
        _run("systemd-sysusers", Path(_USER).name)
        _run("systemctl", "daemon-reload")
        _run("systemctl", "enable", "nodetally.service")
        _run("systemctl", "restart", "nodetally.service")
        _run("systemctl", "--no-block", "try-restart", Path(_REPAIR_UNIT).name)
    outcome = "running" if live else "installed, not enabled"
    return f"{outcome}; the settings are in {root / _SETTINGS}"


def uninstall_service(root: Path, purge: bool) -> str:
    """Stop the service and remove it. Says what was done."""
    live, packaged = _is_live(root), (root / _PACKAGED_UNIT).exists()
    for unit in (root / _REPAIR_UNIT, root / _UNIT):
        if live and (packaged or unit.exists()):
            _run("systemctl", "disable", "--now", unit.name)
    folders = [(root / _SETTINGS).parent, root / _STATE]
    with _changing(root):
        for name in (_UNIT, _REPAIR_UNIT, _USER):
            (root / name).unlink(missing_ok=True)
        if (root / _LINK).is_symlink():
            (root / _LINK).unlink()
        for folder in folders:
            if purge and folder.exists():
                shutil.rmtree(folder)
    if live:
        _run("systemctl", "daemon-reload")
    kept = [str(folder) for folder in folders if folder.exists()]
    kept += ["the user nodetally", *(["the package, for apt or rpm to remove"] if packaged else [])]
    return f"removed the service; kept: {', '.join(kept)}"


def _is_live(root: Path) -> bool:
    if root.resolve() != Path("/"):
        return False
    if not Path("/run/systemd/system").is_dir():
        raise RefusedError("systemd is not running here; for a disk image, use --root")
    return True


def _installed(ending: str) -> Path:
    from importlib import metadata

    # A bundle's interpreter is python/bin/python3.N, and this file marks it.
    if os.path.exists(f"{sys.executable}._pth"):
        return Path(sys.executable).parents[2] / ending
    for file in metadata.files("nodetally") or ():
        if f"/{file}".endswith(f"/{ending}"):
            return Path(os.path.normpath(str(file.locate())))
    raise RefusedError(f"this installation lacks {ending}; install the wheel")


def _shipped(name: str) -> str:
    return _installed(f"share/nodetally/{name}").read_text()


def _link(link: Path, program: Path) -> None:
    if link.is_symlink() or not link.exists():
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(program)


def _write(path: Path, text: str) -> None:
    # The service's user must be able to reach these whatever root's umask is.
    mask = os.umask(0o022)
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    finally:
        os.umask(mask)
    replace_file(path, text)


@contextlib.contextmanager
def _changing(root: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RefusedError(f"files below {root} cannot be changed: {error}") from None


def _run(*command: str) -> None:
    try:
        subprocess.run(command, check=True)
    except (OSError, subprocess.CalledProcessError):
        raise CannotTellError(
            f"`{' '.join(command)}` failed; see journalctl -u nodetally"
        ) from None
