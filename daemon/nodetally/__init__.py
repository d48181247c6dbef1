"""nodetally: which accelerators a node has, and which of them can take work right now.

The public Python names are `__version__`, and those of `nodetally.api` and `nodetally.client`.
"""

__version__ = "0.3.0"
__all__ = ["__version__"]
