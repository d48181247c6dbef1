"""What a vendor's ticket asks about a device."""

from nodetally.api import Device
from nodetally.rules.faults import REPEAT_DAYS


def facts_of(device: Device) -> dict[str, object]:
    """The facts, by the names that people read. A value of None is unknown."""
    kinds, mode = ("corrected", "uncorrected"), device.readings.get("ecc_mode")
    counts = {kind: device.readings.get(f"ecc_lifetime_{kind}_errors") for kind in kinds}
    lifetime = [f"{count} {kind}" for kind, count in counts.items() if count is not None]
    return {
        "Verdict": device.verdict,
        "Health": f"{device.health}, {'' if device.allocatable else 'not '}on offer",
        "Vendor": device.vendor,
        "Product": device.product,
        "Serial": device.serial,
        "Part number": device.part_number,
        "Firmware": device.firmware_version,
        "InfoROM": device.inforom_version,
        "UUID": device.uuid,
        "PCI address": device.pci_address,
        "Slot": device.slot,
        "Memory": device.memory_bytes and f"{device.memory_bytes / 2**30:.1f} GiB",
        "Clock": _clock(device),
        "ECC mode": None if mode is None else "on" if mode else "off",
        "ECC lifetime": ", ".join(lifetime) or None,
        "Driver": device.driver_version,
        "Runtime": device.runtime_version,
        f"Faults in {REPEAT_DAYS} days": device.recent_faults,
        "Events counted": events_counted(device) or None,
    }


def events_counted(device: Device) -> str:
    """`xid_13 x2, xid_79 x1`."""
    return ", ".join(f"{code} x{count}" for code, count in device.event_counts.items())


def _clock(device: Device) -> str | None:
    """`1200 of 1980 MHz, lowered for: power_cap`."""
    if (clock := device.readings.get("clock_hertz")) is None:
        return None
    clocks = (clock, *filter(None, [device.readings.get("clock_max_hertz")]))
    why = f", lowered for: {', '.join(device.throttle_reasons)}" if device.throttle_reasons else ""
    return f"{' of '.join(f'{hertz / 1e6:.0f}' for hertz in clocks)} MHz{why}"
