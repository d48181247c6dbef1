"""Building the fake libraries, and writing the scenarios that drive them."""

import hashlib
import os
import subprocess
import threading
from pathlib import Path

SOURCES = Path(__file__).with_name("fakes")
BUILD = Path(__file__).parents[2] / "build" / "fakes"
_SAVING = threading.Lock()
FILES = {"nvml": "libnvidia-ml.so.1", "mxsml": "libmxsml.so"}


def build(name, old=False):
    """The path of a fake library, compiled unless its source is unchanged."""
    source = SOURCES / f"{name}.c"
    digest = hashlib.sha256(source.read_bytes() + (SOURCES / "scenario.h").read_bytes())
    target = BUILD / f"{name}-{'old' if old else 'new'}-{digest.hexdigest()[:12]}.so"
    if not target.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        draft = target.with_suffix(f".{os.getpid()}")
        flags = ["-shared", "-fPIC", "-O1", "-pthread", "-w", *["-DOLD_DRIVER"] * old]
        # One function may call another that `drop_symbols` has hidden.
        flags.append("-Wl,-Bsymbolic")
        flags += [f"-Wl,-soname,{FILES[name]}"] if name in FILES else []
        subprocess.run([os.environ.get("CC", "cc"), *flags, "-o", draft, source], check=True)
        draft.replace(target)
    return target


class Scope:
    """A device, a partition or the library as a whole, as the fake sees it."""

    def __init__(self, library, key, values):
        self.library, self.key, self.values = library, key, values
        library.scopes.append(self)

    def set(self, **values):
        """Change values while the daemon runs. None makes a field unsupported."""
        self.values.update(values)
        self.library.save()
        return self

    def fail(self, how, function=None):
        """See scenario.h for the kinds of fault."""
        return self.set(**{f"fault.{function}" if function else "fault": how})

    def repair(self):
        return self.set(**{key: None for key in self.values if key.startswith("fault")})


class Library(Scope):
    """One vendor's library on a fake host."""

    def __init__(self, name, folder, **values):
        self.name, self.scopes, self.listed = name, [], []
        self.file = folder / "lib" / FILES[name]
        self.scenario = folder / f"{name}.scenario"
        self.log = Path(f"{self.scenario}.log")
        self.events = Path(f"{self.scenario}.events")
        self.events.touch()
        super().__init__(self, "library", values)
        self.save()

    def install(self, old=False):
        """Put the library on the loader's path, in a new file as a package manager would."""
        draft = self.file.with_name("draft")
        draft.write_bytes(build(self.name, old).read_bytes())
        draft.replace(self.file)

    def drop_symbols(self, *symbols):
        """Make the installed library one that lacks these functions."""
        content = self.file.read_bytes()
        for symbol in symbols:
            name = f"{symbol}\0".encode()
            assert name in content
            content = content.replace(name, b"_" + name[1:])
        self.file.write_bytes(content)

    def uninstall(self):
        self.file.unlink()

    def save(self):
        # The stand-in for nvidia-smi changes cards from threads of its own.
        with _SAVING:
            self._save()

    def _save(self):
        self.values["devices"] = ",".join(scope.key for scope in self.listed)
        lines = [
            f"{scope.key}.{key}={value}".replace("\n", "\x1e")
            for scope in self.scopes
            for key, value in scope.values.items()
            if value is not None
        ]
        draft = self.scenario.with_suffix(".draft")
        draft.write_bytes("\n".join(lines).encode(errors="surrogateescape"))
        # Inode numbers are reused and file times are coarse, so make each version distinct.
        self.version = getattr(self, "version", 0) + 1
        os.utime(draft, (self.version, self.version))
        draft.replace(self.scenario)

    def calls(self, what):
        """The process id and detail of each logged call of a kind."""
        lines = self.log.read_text().splitlines() if self.log.exists() else []
        entries = (line.split(" ", 2) for line in lines)
        return [(int(pid), detail) for pid, kind, detail in entries if kind == what]
