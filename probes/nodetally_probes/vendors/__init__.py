"""One module or package for each vendor, and the list of them.

No code outside this package tests for a vendor's name.
"""

from collections.abc import Mapping
from functools import cache
from importlib import import_module

from nodetally_probes.api import Vendor
from nodetally_probes.api.quirks import Quirks

# The vendors, in the map's order. Each has a module of its name, with `_` for `-`,
# that holds `VENDOR`.
BUILT_IN = (
    "nvidia",
    "metax",
    "google",
    "amd",
    "intel",
    "intel-gaudi",
    "aws",
    "tenstorrent",
    "huawei",
    "rebellions",
    "furiosa",
    "mobilint",
    "cambricon",
    "mthreads",
    "hygon",
    "iluvatar",
)
_NO_QUIRKS = Quirks()


def load_vendor(name: str) -> Vendor:
    """One vendor. A worker that serves it imports no other."""
    if name not in BUILT_IN:
        from nodetally_probes.vendors.plugins import load_plugin

        return load_plugin(name)
    vendor: Vendor = import_module(f"{__name__}.{name.replace('-', '_')}").VENDOR
    return vendor


@cache
def _plugins() -> tuple[Mapping[str, Vendor], Mapping[str, str]]:
    from nodetally_probes.vendors.plugins import load_plugins

    return load_plugins(taken=BUILT_IN)


@cache
def all_vendors() -> Mapping[str, Vendor]:
    """The built-in vendors and those of the plug-ins that work, by name."""
    return {**{name: load_vendor(name) for name in BUILT_IN}, **_plugins()[0]}


def broken_plugins() -> Mapping[str, str]:
    """What is wrong with each plug-in that is left out, by its name."""
    return _plugins()[1]


def quirks_of(name: str) -> Quirks:
    """A vendor's quirks; the defaults for a plug-in, or a vendor of a later release."""
    return load_vendor(name).quirks if name in BUILT_IN else _NO_QUIRKS


def masks_in(environ: Mapping[str, str]) -> tuple[str, ...]:
    """The visibility variables that are set."""
    known = {name for vendor in all_vendors().values() for name in vendor.mask_variables}
    return tuple(sorted(name for name in known if name in environ))
