"""The folder that every package holds: bin/nodetally, share/, and python/ with all that it runs on.

Python has a folder of its own because /opt/nodetally may already be a virtual environment, whose
pyvenv.cfg and lib/ it would otherwise take for its own.
"""

import json
import re
import shutil
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Any

from downloads import HERE, PINS, PYTHON, REPOSITORY, install_wheels, interpreter, run, tools

_OLDEST_GLIBC = (2, 17)
_OF_GLIBC = re.compile(r"(ld-linux-.*|lib(c|dl|m|pthread|rt|util))\.so\.\d")
_UNUSED = shutil.ignore_patterns(
    *("__pycache__", "site-packages", "config-3*", "ensurepip", "venv", "pydoc_data"),
    *("test", "_test*", "_ctypes_test*", "xx*", "_xx*"),
    *("idlelib", "tkinter", "_tkinter*", "turtle*", "curses", "_curses*", "readline.*"),
    *("sqlite3", "_sqlite3*"),
)
# With this file beside it, Python takes no path and no variable from the user, in workers either.
_IMPORT_PATH = f"""\
../lib/{PYTHON}
../lib/{PYTHON}/lib-dynload
../lib/{PYTHON}/site-packages
/usr/local/lib/nodetally
"""
COMPLETIONS = {
    "bash": "bash-completion/completions/nodetally",
    "zsh": "zsh/site-functions/_nodetally",
    "fish": "fish/vendor_completions.d/nodetally.fish",
}


def assemble(arch: str, bundle: Path) -> str:
    """Fill a new folder, and return nodetally's version."""
    source, python = interpreter(arch), bundle / "python"
    site = python / "lib" / PYTHON / "site-packages"
    shutil.copytree(source / "lib" / PYTHON, site.parent, ignore=_UNUSED)
    copy(source / "bin" / PYTHON, python / "bin" / PYTHON)
    (python / f"bin/{PYTHON}._pth").write_text(_IMPORT_PATH)

    install_wheels(arch, site)
    (site / "share").rename(bundle / "share")
    # These name the build folder.
    shutil.rmtree(site / "bin")
    for file in site.glob("*.dist-info/direct_url.json"):
        file.unlink()
    for file in [*site.rglob("*.c"), *site.rglob("*.pyx")]:
        file.unlink()

    libraries = _add_libraries(source, python)
    run(tools() / "bin/llvm-strip", "--strip-unneeded", *_binaries(python))
    # The service cannot write a cache, and a package keeps no file times to check one against.
    compile_all = ["-m", "compileall", "-q", "--invalidation-mode=unchecked-hash"]
    run(tools() / "bin" / PYTHON, "-I", *compile_all, "-s", bundle, site.parent)

    (launcher := bundle / "bin/nodetally").parent.mkdir()
    launcher.write_text((HERE / "launcher").read_text().replace("@PYTHON@", PYTHON))
    launcher.chmod(0o755)
    _add_completions(bundle / "share", site)
    _add_licences(bundle / "share/licenses", source, libraries, site)
    # The manual has the repository's layout, so that its links and the alerts' lead somewhere.
    for name in ("README.md", "CHANGELOG.md", "CONTRIBUTING.md", "LICENSE"):
        copy(REPOSITORY / name, bundle / "share/doc" / name)
    shutil.copytree(REPOSITORY / "docs", bundle / "share/doc/docs")
    (bundle / "share/doc/config").symlink_to("../nodetally")
    run("chmod", "-R", "u+w,go=rX", bundle)
    (own,) = metadata.distributions(name="nodetally", path=[str(site)])
    return own.version


def copy(source: Path, target: Path) -> None:
    """Copy a file, and make the folders above it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(source, target)


def _binaries(python: Path) -> list[Path]:
    return [python / "bin" / PYTHON, *python.rglob("*.so"), *python.rglob("*.so.*")]


def _add_libraries(source: Path, python: Path) -> set[str]:
    """Copy the shared libraries that are needed, and see that all else is in an old glibc."""
    added: set[str] = set()
    waiting = _binaries(python)
    while waiting:
        file = waiting.pop()
        needs = run(tools() / "bin/llvm-objdump", "-p", file)
        for major, minor in re.findall(r" GLIBC_(\d+)\.(\d+)", needs):
            if (int(major), int(minor)) > _OLDEST_GLIBC:
                raise SystemExit(f"{file} needs glibc {major}.{minor}")
        for name in re.findall(r"NEEDED +(\S+)", needs):
            if not _OF_GLIBC.fullmatch(name) and f"lib/{name}" not in added:
                copy(source / "lib" / name, python / "lib" / name)
                added.add(f"lib/{name}")
                waiting.append(python / "lib" / name)
    return added


def _add_completions(share: Path, site: Path) -> None:
    # The bundle of another architecture cannot be run, but its command line is pure Python.
    script = "import sys; sys.path.append(sys.argv[1]); import typer.completion as c; "
    script += "print(c.get_completion_script(prog_name='nodetally', "
    script += "complete_var='_NODETALLY_COMPLETE', shell=sys.argv[2]))"
    for shell, name in COMPLETIONS.items():
        text = run(tools() / "bin" / PYTHON, "-IBc", script, site, shell)
        if shell == "zsh":
            # zsh loads the file at the first Tab, and expects it to answer that one too.
            text += "_nodetally_completion\n"
        (share / name).parent.mkdir(parents=True)
        (share / name).write_text(text)


def _add_licences(folder: Path, source: Path, libraries: set[str], site: Path) -> None:
    """A folder of texts for each part, and a list of the parts."""
    rows = []
    for name, version, licence, texts in (*_conda_parts(source, libraries), *_wheel_parts(site)):
        if not texts:
            raise SystemExit(f"no licence text was found for {name}")
        for title, text in texts.items():
            (folder / name / title).parent.mkdir(parents=True, exist_ok=True)
            (folder / name / title).write_bytes(text)
        rows.append(f"{name:20} {version:12} {licence}".rstrip() + "\n")
    (folder / "INDEX").write_text("".join(sorted(rows, key=str.lower)))


_Part = tuple[str, str, str, dict[str, bytes]]


def _conda_parts(source: Path, libraries: set[str]) -> Iterator[_Part]:
    def records(environment: Path) -> dict[str, Any]:
        found = (json.loads(file.read_text()) for file in environment.glob("conda-meta/*.json"))
        return {record["name"]: record for record in found}

    def texts(record: dict[str, Any]) -> dict[str, bytes]:
        return _files(Path(record["extracted_package_dir"], "info/licenses"))

    installed = records(source)
    for name, record in installed.items():
        if name == "python" or libraries & set(record["files"]):
            if name not in ("python", *PINS["libraries"]):
                raise SystemExit(f"{name} is carried, so pin it in pins.toml")
            found = texts(record)
            if name == "libgcc":
                # Its package has the exception alone. The linker's has the licence that it amends.
                linker = next(r for n, r in installed.items() if n.startswith("ld_impl"))
                found = _files(source / "share/licenses/gcc-libs")
                found["COPYING3"] = texts(linker)["COPYING3"]
            yield name, record["version"], record["license"], found
    libuv = records(tools())["libuv"]
    yield "libuv", "in uvloop", libuv["license"], texts(libuv)


def _wheel_parts(site: Path) -> Iterator[_Part]:
    for folder in site.glob("*.dist-info"):
        about = metadata.PathDistribution(folder).metadata
        wanted = re.compile("LICEN[CS]E|COPYING|NOTICE|sboms/", re.IGNORECASE)
        texts = {
            name.removeprefix("licenses/"): text
            for name, text in _files(folder).items()
            if wanted.search(name)
        }
        if about["Name"] == "nvidia-ml-py":
            # Its licence is the comment that the module begins with.
            texts = {"LICENSE": (site / "pynvml.py").read_bytes().partition(b"\n\n")[0] + b"\n"}
        classes = [c for c in about.get_all("Classifier", []) if c.startswith("License ::")]
        named = about.get_all("License-Expression") or about.get_all("License") or classes or [""]
        licence = named[0].partition("\n")[0].rpartition(" :: ")[2]
        yield about["Name"], about["Version"], licence, texts


def _files(folder: Path) -> dict[str, bytes]:
    return {str(f.relative_to(folder)): f.read_bytes() for f in folder.rglob("*") if f.is_file()}
