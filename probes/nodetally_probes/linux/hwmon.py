"""The kernel's hwmon interface, in base units."""

from nodetally_probes.linux.native import scaled
from nodetally_probes.linux.sysfs import matching, numeric_order, read_int, read_text

# Channels are chosen by label, since boards leave some out: an MI300 has no `edge`.
_CHIP_LABELS = ("edge", "junction", "pkg", None)
_MEMORY_LABELS = ("mem", "vram")
# In xe, channel 1 is the card and 2 the chip; `max` is the sustained limit and `cap` that of a
# burst. amdgpu has only `cap`.
_LIMITS = ("power1_max", "power2_max", "power1_cap", "power2_cap")


def _matches(folder: str, pattern: str) -> list[str]:
    return sorted((f"{folder}/{name}" for name in matching(folder, pattern)), key=numeric_order)


def read(device: str) -> dict[str, float | None]:
    """Heat, power and energy of the device in a sysfs folder."""
    # i915 registers the card's folder first, and then one for each tile.
    if not (folders := _matches(device, "hwmon/hwmon*")):
        return {}
    channels: dict[str | None, str] = {}
    for path in _matches(folders[0], "temp*_input"):
        channels.setdefault(read_text(path.removesuffix("input") + "label"), path)

    def first(*paths: str | None, over: int) -> float | None:
        values = (read_int(path) for path in paths if path)
        return scaled(next((value for value in values if value is not None), None), over=over)

    def micro(*names: str) -> float | None:
        return first(*(f"{folders[0]}/{name}" for name in names), over=10**6)

    others = (p for label, p in channels.items() if not (label or "").startswith(_MEMORY_LABELS))
    return {
        "temperature_celsius": first(*map(channels.get, _CHIP_LABELS), *others, over=1000),
        # amdgpu shows the channel, at 0, on boards that have no such sensor.
        "memory_temperature_celsius": first(*map(channels.get, _MEMORY_LABELS), over=1000) or None,
        "power_watts": micro("power1_average", "power1_input"),
        # A limit of 0 means that the limit is not in force.
        "power_limit_watts": next(filter(None, map(micro, _LIMITS)), None),
        "energy_joules": micro("energy1_input", "energy2_input"),
    }
