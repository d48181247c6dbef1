"""nodetally: which accelerators a node has, and which of them can take work right now.

The public interfaces are the command line, the settings, the HTTP API and the metrics. The only
public Python name is `__version__`.
"""

__version__ = "0.1.0"
__all__ = ["__version__"]
