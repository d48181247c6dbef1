"""Settings: their schema, and how they are gathered from a file, variables and flags."""

from nodetally.settings.schema import Settings
from nodetally.settings.sources import Loaded, SettingsError, load

__all__ = ["Loaded", "Settings", "SettingsError", "load"]
