"""The drain that Slurm's hooks keep, of which they tell the daemon in the state folder."""

import json

from nodetally.facts.faults import Fault, Findings
from nodetally.settings import Settings


def read_drain(settings: Settings) -> Findings:
    """One finding for each GPU that a job has not left clean; else one for any other drain."""
    try:
        drain = json.loads(settings.unclean_file.read_bytes())
    except (FileNotFoundError, NotADirectoryError):
        return Findings((Fault("drained"),) if settings.drained_file.exists() else ())
    return Findings(
        tuple(Fault("left_unclean", str(drain["why"]), str(d)) for d in drain["devices"])
    )
