"""The drain that Slurm's hooks keep, of which they tell the daemon in the state folder."""

import json
from pathlib import Path

from nodetally.facts.faults import Fault, Findings


def read_drain(unclean_file: Path, drained_file: Path) -> Findings:
    """One finding for each GPU that a job has not left clean; else one for any other drain."""
    try:
        drain = json.loads(unclean_file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Findings((Fault("drained"),) if drained_file.exists() else ())
    return Findings(
        tuple(Fault("left_unclean", str(drain["why"]), str(d)) for d in drain["devices"])
    )
