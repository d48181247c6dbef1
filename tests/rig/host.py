"""A fake host: a sysfs tree, and cards that are both on its bus and in a vendor's library."""

import os
import shutil
import time
import uuid
from itertools import count as counter

from rig.libraries import Library, Scope, build

H100 = "NVIDIA H100 80GB HBM3"
H100_BYTES = 81559 * 2**20
C500_BYTES = 65536 * 2**20
GIB = 2**30

_COMMON = dict(load=0, temperature=32, throttle=0, ecc_corrected=0, ecc_uncorrected=0, width=16)
_NVIDIA = dict(
    _COMMON,
    memory=H100_BYTES,
    reserved=479 * 2**20,
    used=0,
    power_mw=70_000,
    power_limit_mw=700_000,
    energy_mj=123_456_789,
    clock0=1980,
    clock1=1980,
    clock2=2619,
    max_clock1=1980,
    default_limit_mw=700_000,
    capability_major=9,
    max_width=16,
    generation=5,
    max_generation=5,
    remap_pending=0,
    compute_mode=0,
    virtualization=0,
    sram_exceeded=0,
    unrepairable=0,
    channel_repair=0,
    event_types=0xB,
    field82=40,
    field94=0,
    field230=0,
)
_METAX = dict(
    _COMMON,
    memory=C500_BYTES,
    used=826 * 2**20,
    power_mw=57_000,
    power_limit_mw=350_000,
    clock1=1600,
    max_clock1=1600,
    clock2=1800,
    max_width=16,
)


class Card(Scope):
    """A card that a library lists."""

    def __init__(self, host, library, address, pci, values):
        super().__init__(library, f"card{len(library.scopes)}", values)
        self.host, self.pci, self.id = host, pci, address
        self.uuid = values["uuid"] = host.new_uuid("GPU")
        self.plug(address)

    def plug(self, address=None):
        """Put the card on the bus and in the library's list."""
        self.id = address or self.id
        self.host.add_function(self.id, **self.pci)
        # NVML writes addresses in capitals, with a domain of eight digits.
        self.values["bus_id"] = (
            self.id.upper().zfill(16) if self.library.name == "nvml" else self.id
        )
        self.relist()

    def relist(self):
        self.library.listed = sorted({*self.library.listed, self}, key=lambda card: card.id)
        self.library.save()

    def unlist(self):
        """The library forgets the card, with no error."""
        self.library.listed = [card for card in self.library.listed if card is not self]
        self.library.save()

    def unplug(self):
        self.host.remove_function(self.id)
        self.unlist()

    def pass_through(self):
        self.host.bind(self.id, "vfio-pci")
        self.unlist()

    def announce(self, xid=0, kind=0x8):
        with self.library.events.open("a") as file:
            file.write(f"{self.key} {kind} {xid}\n")

    def add_part(self, slot, prefix="GPU", **values):
        """Add a MIG instance (`instance0`), a die (`die1`) or an sGPU slice (`sgpu2`)."""
        values |= {"uuid": self.host.new_uuid(prefix), "card": self.key}
        part = Scope(self.library, f"part{len(self.library.scopes)}", values)
        part.uuid = values["uuid"]
        self.set(**{slot: part.key})
        return part

    def split(self, profiles):
        """Turn MIG on, with a profile for each slot that is filled."""
        self.values |= {f"instance{slot}": None for slot in range(7)}
        self.set(mig=1, mig_slots=7, load=None)
        return [
            self.add_part(
                f"instance{slot}",
                prefix="MIG",
                name=f"{self.values['name']} MIG {profile}",
                memory=int(profile.split(".")[-1].partition("gb")[0]) * GIB,
                gi=slot + 1,
                ci=0,
            )
            for slot, profile in profiles.items()
        ]


class Host:
    """64 CPUs, 512 GiB and a bus with no accelerator, until a test adds some."""

    def __init__(self, folder):
        self.folder, self.root = folder, folder / "root"
        self.state_dir = folder / "state"
        (folder / "lib").mkdir(parents=True)
        self.nvml = Library("nvml", folder, driver="580.65.06", cuda=13000)
        self.mxsml = Library("mxsml", folder, driver="3.6.11", maca="3.5.3.18")
        self._buses, self._serials = counter(0x18), counter(1)
        self.log_sequence = counter()
        # The bridges above a function, from the root port down, where a test has set them.
        self.bridges = {}
        self.write("sys/devices/system/cpu/online", "0-63")
        self.write("proc/meminfo", f"MemTotal:       {512 * 2**20} kB\nMemFree: 1 kB")
        self.write("proc/sys/kernel/hostname", "gpu-17")
        self.write("etc/machine-id", "0123456789abcdef0123456789abcdef")
        self.reboot()
        self.add_function("0000:00:00.0", 0x8086, 0x09A2, 0x060000)

    def environment(self, **more):
        """Variables under which nodetally sees this host and nothing of the real one."""
        unwanted = ("NODETALLY_", "TPU_", "NOTIFY_", "JOURNAL_")
        return {
            **{
                name: value
                for name, value in os.environ.items()
                if not name.startswith(unwanted) and "VISIBLE" not in name
            },
            "LD_LIBRARY_PATH": str(self.folder / "lib"),
            "FAKE_NVML": str(self.nvml.scenario),
            "FAKE_MXSML": str(self.mxsml.scenario),
            "NODETALLY_CONFIG": os.devnull,
            "NODETALLY_HOST_ROOT": str(self.root),
            "NODETALLY_STATE_DIR": str(self.state_dir),
            "NODETALLY_PROBES__METAX__LIBRARY": str(self.mxsml.file),
            **more,
        }

    def write(self, path, text=""):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.folder / "draft").write_text(f"{text}\n")
        draft.replace(file)

    def link(self, path, target):
        file = self.root / path
        file.parent.mkdir(parents=True, exist_ok=True)
        (draft := self.folder / "draft-link").symlink_to(target)
        draft.replace(file)

    def reboot(self):
        self.write("proc/sys/kernel/random/boot_id", uuid.uuid4())
        (self.root / "dev/kmsg").unlink(missing_ok=True)
        self.log_sequence = counter()

    def log(self, *messages, priority=4, ago=0, flag="-"):
        """Append records as /dev/kmsg gives them. Priorities from 8 on are a program's."""
        microseconds = max(int((time.monotonic() - ago) * 1e6), 0)
        (self.root / "dev").mkdir(exist_ok=True)
        with (self.root / "dev/kmsg").open("a") as file:
            file.writelines(
                f"{priority},{next(self.log_sequence)},{microseconds},{flag};{message}\n"
                for message in messages
            )

    def add_process(self, pid, cgroup="0::/user.slice", uid=1000):
        self.write("etc/passwd", "ada:x:1000:1000::/home/ada:/bin/sh")
        self.write(f"proc/{pid}/status", f"Name:\tx\nUid:\t{uid}\t{uid}\t{uid}\t{uid}")
        self.write(f"proc/{pid}/comm", "python")
        self.write(f"proc/{pid}/cgroup", cgroup)

    def install_cuda(self):
        """The fake libcuda, which reads NVML's scenario."""
        shutil.copy(build("cuda"), self.folder / "lib/libcuda.so.1")

    def new_uuid(self, prefix):
        return f"{prefix}-{uuid.uuid5(uuid.NAMESPACE_OID, str(next(self._serials)))}"

    def new_address(self):
        return f"0000:{next(self._buses):02x}:00.0"

    def function(self, address):
        """A PCI function's folder, relative to the root. Each sits behind a bridge of its own."""
        above = "/".join(self.bridges.get(address, [f"bridge-{address}"]))
        return f"sys/devices/pci0000:00/{above}/{address}"

    def add_function(self, address, vendor, device, kind, driver=None, parent=None, **files):
        folder = self.function(address)
        files |= {"vendor": f"{vendor:#06x}", "device": f"{device:#06x}", "class": f"{kind:#08x}"}
        for name, value in files.items():
            self.write(f"{folder}/{name}", value)
        self.bind(address, driver)
        if parent:
            self.link(f"{folder}/physfn", f"../{parent}")
        self.link(f"sys/bus/pci/devices/{address}", f"../../../../{folder}")
        return address

    def bind(self, address, driver):
        if driver:
            self.link(f"{self.function(address)}/driver", f"../../../../bus/pci/drivers/{driver}")
        else:
            (self.root / self.function(address) / "driver").unlink(missing_ok=True)

    def remove_function(self, address):
        (self.root / "sys/bus/pci/devices" / address).unlink()
        shutil.rmtree(self.root / self.function(address))

    def remove_bus(self):
        shutil.rmtree(self.root / "sys/bus/pci")

    def _add_cards(self, library, count, address, pci, values):
        if not library.file.exists():
            library.install()
        return [
            Card(self, library, address or self.new_address(), pci, dict(values, minor=minor))
            for minor in range(len(library.listed), len(library.listed) + count)
        ]

    def add_nvidia(self, count=1, name=H100, address=None, kind=0x030200, pci=(), **values):
        pci = dict(vendor=0x10DE, device=0x2330, kind=kind, driver="nvidia") | dict(pci)
        return self._add_cards(self.nvml, count, address, pci, _NVIDIA | values | {"name": name})

    def add_metax(self, count=1, name="MXC500", address=None, pci=(), **values):
        pci = dict(vendor=0x9999, device=0x4001, kind=0x038000, driver="METAX") | dict(pci)
        return self._add_cards(self.mxsml, count, address, pci, _METAX | values | {"name": name})

    def add_tpus(self, count=4, device=0x006F, driver="vfio-pci", functions=1, **files):
        slots = [f"0000:00:{4 + number:02x}" for number in range(count)]
        for slot in slots:
            for function in range(functions):
                self.add_function(f"{slot}.{function}", 0x1AE0, device, 0xFF0000, driver, **files)
        return [f"{slot}.0" for slot in slots]
