"""The drain that Slurm's hooks keep for GPUs which a job has not left clean."""

import json
from pathlib import Path

from nodetally.facts.faults import Fault, Findings


def read_unclean(file: Path) -> Findings:
    """One finding for each of those GPUs."""
    try:
        drain = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Findings()
    return Findings(
        tuple(Fault("left_unclean", str(drain["why"]), str(d)) for d in drain["devices"])
    )
