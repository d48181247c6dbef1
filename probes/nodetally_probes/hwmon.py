"""The kernel's hwmon interface, in base units."""

import glob

from nodetally_probes.native import scaled
from nodetally_probes.sysfs import read_int, read_text

# Channels are chosen by label, since boards leave some out: an MI300 has no `edge`.
_CHIP_LABELS = ("edge", "junction", "pkg", None)
_MEMORY_LABELS = ("mem", "vram")


def read(device: str) -> dict[str, float | None]:
    """Heat, power and energy of the device in a sysfs folder."""
    if not (folders := sorted(glob.glob(f"{glob.escape(device)}/hwmon/hwmon*"))):
        return {}
    channels: dict[str | None, str] = {}
    for path in sorted(glob.glob(f"{glob.escape(folders[0])}/temp*_input")):
        channels.setdefault(read_text(path.removesuffix("input") + "label"), path)

    def first(*paths: str | None, over: int) -> float | None:
        values = (read_int(path) for path in paths if path)
        return scaled(next((value for value in values if value is not None), None), over=over)

    def micro(*names: str) -> float | None:
        return first(*(f"{folders[0]}/{name}" for name in names), over=10**6)

    others = (path for label, path in channels.items() if label not in _MEMORY_LABELS)
    return {
        "temperature_celsius": first(*map(channels.get, _CHIP_LABELS), *others, over=1000),
        "memory_temperature_celsius": first(*map(channels.get, _MEMORY_LABELS), over=1000),
        "power_watts": micro("power1_average", "power1_input"),
        # A limit of 0 means that none is in force.
        "power_limit_watts": micro("power1_cap", "power1_max") or None,
        "energy_joules": micro("energy1_input", "energy2_input"),
    }
