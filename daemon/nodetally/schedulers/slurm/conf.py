"""Finding Slurm's settings, and reading gres.conf by the rules of Slurm's own parser."""

import itertools
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from nodetally.api import RefusedError
from nodetally.system.files import replace_file
from nodetally_probes.linux.sysfs import read_text

# The first folder is where a configless node keeps the files that the controller has sent.
_FOLDERS = ("/run/slurm/conf", "/etc/slurm", "/etc/slurm-llnl", "/usr/local/etc")
_MOST_INCLUDES = 5
_EXPORTED = {"nodename", "name", "type", "file", "multiplefiles", "flags", "count"}
# A site may wrap our script in one of its own.
_MOST_ANCESTORS = 5
_BEFORE_COMMENT = re.compile(r"(?:[^\\#]|\\.?)*")
_PAIR = re.compile(r"""([\w.]+)\s*=\s*(?:"([^"]*)"|(\S+))""")


def of_slurmd() -> str | None:
    """The slurm.conf of the slurmd that started us. Slurm does not pass it to a health check."""
    pid = str(os.getppid())
    for _ in range(_MOST_ANCESTORS):
        name, _, rest = (read_text(f"/proc/{pid}/stat") or "").rpartition(") ")
        if name.endswith("(slurmd"):
            flag = re.search(r"\0-[Dbcsv]*f\0?([^\0]+)", read_text(f"/proc/{pid}/cmdline") or "")
            variables = read_text(f"/proc/{pid}/environ") or ""
            found = flag or re.search(r"(?:^|\0)SLURM_CONF=([^\0]+)", variables)
            return found[1] if found else None
        pid = rest.split()[1] if rest else "0"
    return None


def gres_lines(name: str, environ: Mapping[str, str]) -> list[dict[str, str]]:
    """The lines of gres.conf that apply to the node, with keys in lower case."""
    folders = [os.path.dirname(environ["SLURM_CONF"])] if environ.get("SLURM_CONF") else _FOLDERS
    paths = [Path(folder, "gres.conf") for folder in folders]
    lines = _lines(next(filter(os.path.exists, paths), paths[0]))
    return [line for line in lines if name in expand(line.get("nodename", name))]


def install(path: Path, text: str) -> None:
    """Replace a gres.conf whole, unless it has other nodes or an affinity. Raises RefusedError."""
    ours = [_pairs(line) for line in _joined(text)]
    names = {None, *(line.get("nodename") for line in ours)}
    if any(line.keys() - _EXPORTED or line.get("nodename") not in names for line in _lines(path)):
        raise RefusedError(f"{path} has lines that the export would lose; merge the two by hand")
    try:
        replace_file(path.resolve(), text)
    except OSError as error:
        raise RefusedError(f"{path} cannot be written: {error.strerror}") from None


def _lines(path: Path, depth: int = 0) -> Iterator[dict[str, str]]:
    for line in _joined(read_text(path) or ""):
        included = re.match(r"include\s+(\S+)", line, re.IGNORECASE)
        if included and depth < _MOST_INCLUDES:
            yield from _lines(path.parent / included[1], depth + 1)
        else:
            yield _pairs(line)


def _pairs(line: str) -> dict[str, str]:
    return {key.lower(): quoted or bare for key, quoted, bare in _PAIR.findall(line)}


def _joined(text: str) -> Iterator[str]:
    """A comment is dropped first. Then a backslash continues its line, even before blanks."""
    whole = ""
    for line in (*text.split("\n"), ""):
        line = _BEFORE_COMMENT.findall(line)[0].rstrip()
        if (len(line) - len(line.rstrip("\\"))) % 2:
            whole += line[:-1]
        else:
            yield re.sub(r"\\(.)", r"\1", whole + line)
            whole = ""


def expand(hostlist: str) -> list[str]:
    """`gpu[01-02,7],head` is gpu01, gpu02, gpu7 and head."""
    names: list[str] = []
    for item in re.findall(r"(?:[^,\[]|\[[^\]]*\])+", hostlist):
        # The pieces between brackets are at the odd places.
        pieces = enumerate(re.split(r"\[([^\]]*)\]", item))
        choices = [list(_numbers(piece)) if place % 2 else [piece] for place, piece in pieces]
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> Iterator[str]:
    for low, high in re.findall(r"([0-9]+)(?:-([0-9]+))?", ranges):
        yield from (str(n).zfill(len(low)) for n in range(int(low), int(high or low) + 1))
