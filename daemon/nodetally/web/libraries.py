"""Keeping the web libraries from loading what the daemon never uses.

This only shortens its start and saves memory. Nothing else depends on it.
"""

import sys
from types import SimpleNamespace

from pydantic import BaseModel


def slim_down() -> None:
    """Call this before FastAPI and uvicorn are imported, and only in the daemon's process."""
    # FastAPI loads all of pydantic's first version, if it can, only to refuse its models.
    sys.modules.setdefault("pydantic.v1", None)  # type: ignore[arg-type]
    # Its models of an OpenAPI document can wait until someone asks for the schema.
    BaseModel.model_config["defer_build"] = True
    # uvicorn, whose version is pinned, would load its own command line and process manager.
    launcher = SimpleNamespace(Server=None, main=None, run=None)
    sys.modules.setdefault("uvicorn.main", launcher)  # type: ignore[arg-type]
