"""Who uses a card: by its library, and where that cannot tell, by root's view of /proc."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from nodetally.api import CannotTellError, Device, Health, Node, Occupancy
from nodetally.repair.plan import Plan, cards_of, family_of
from nodetally.settings import Settings
from nodetally_probes.linux.processes import HOSTS_NAMESPACE
from nodetally_probes.linux.sysfs import link_name, list_names, read_text
from nodetally_probes.vendors import quirks_of


def jobs_in_the_way(plan: Plan, node: Node, settings: Settings) -> list[str]:
    """What the plan's command would end. Raises CannotTellError."""
    cards = _within_reach(plan, node)
    return [f"{card.id}: {user}" for card in cards for user in _users(card, node, settings)]


def holders(plan: Plan, node: Node, settings: Settings) -> list[str]:
    """The processes that have a card open which the plan reaches, as far as that can be seen."""
    files = [file for card in _within_reach(plan, node) for file in _files(card, node, settings)]
    with contextlib.suppress(CannotTellError):
        return _holders(files, (), settings)
    return []


def blockers(plan: Plan, node: Node, settings: Settings) -> list[str]:
    """Whatever may have kept a reset from beginning."""
    modules = quirks_of(plan.card.probe).reset_tool.blocking_modules
    loaded = (name for name in modules if (settings.host_root / "sys/module" / name).exists())
    return holders(plan, node, settings) or [f"the kernel module {name}" for name in loaded]


def _within_reach(plan: Plan, node: Node) -> list[Device]:
    return [card for card in cards_of(node) if plan.takes_node or card.id == plan.card.id]


def _files(card: Device, node: Node, settings: Settings) -> list[str]:
    known = [file for device in family_of(card, node) for file in device.device_files]
    if known or not card.pci_address:
        return known
    file = quirks_of(card.probe).reset_tool.device_file(settings.host_root, card.pci_address)
    return [file] if file else []


def _users(card: Device, node: Node, settings: Settings) -> list[str]:
    if card.has_reason("passed_through", "vgpu_host"):
        raise CannotTellError(f"a virtual machine may be using {card.id}")
    family = family_of(card, node)
    # A pod has its device even while none of its processes has opened it.
    if pods := [f"pod {pod.namespace}/{pod.name}" for device in family for pod in device.pods]:
        return pods
    usable = family[1:] or family
    if busy := [device for device in usable if device.occupancy is Occupancy.IN_USE]:
        processes = (process for device in busy for process in device.processes or ())
        return [_named(p.pid, p.command) for p in processes] or ["in use"]
    if all(device.occupancy for device in usable):
        return []
    # No process can have opened a card that the driver has never had, or that is not ours.
    is_driven = card.health is not Health.MISSING and card.is_within_reach and card.resource
    files = _files(card, node, settings)
    if is_driven and not files:
        raise CannotTellError(f"the device file of {card.id} is unknown, and so is who uses it")
    return _holders(files, quirks_of(card.probe).reset_tool.bystanders, settings)


def _holders(files: Sequence[str], bystanders: Sequence[str], settings: Settings) -> list[str]:
    """The processes that have one of these device files open or mapped."""
    root = settings.host_root
    if link_name(root / "proc/self/ns/pid") not in (None, HOSTS_NAMESPACE):
        raise CannotTellError("the host's processes cannot be seen from this PID namespace")
    numbers = {_device_number(root / file.lstrip("/")) for file in files} - {None}
    found = []
    for pid in sorted(map(int, filter(str.isdecimal, list_names(root / "proc")))):
        folder = root / "proc" / str(pid)
        try:
            links = dict(_open_files(folder))
            # A container may know the device by another path. Other files are not examined, since
            # one on a dead mount would block.
            has_it = _is_mapped(folder, files) or any(
                target in files or ("/dev/" in target and _device_number(link) in numbers)
                for link, target in links.items()
            )
        except (FileNotFoundError, ProcessLookupError):
            continue
        except PermissionError:
            raise CannotTellError("only root can see which processes have a card open") from None
        name = read_text(folder / "comm")
        if has_it and name not in bystanders and not _is_our_worker(links.values()):
            found.append(_named(pid, name))
    return found


def _open_files(process: Path) -> Iterator[tuple[Path, str]]:
    with contextlib.suppress(FileNotFoundError):
        for link in (process / "fd").iterdir():
            with contextlib.suppress(FileNotFoundError):
                yield link, os.readlink(link).removesuffix(" (deleted)")


def _is_mapped(process: Path, files: Sequence[str]) -> bool:
    endings = tuple(f" {file}\n".encode() for file in files)
    with contextlib.suppress(FileNotFoundError), (process / "maps").open("rb") as lines:
        return any(line.endswith(endings) for line in lines)
    return False


def _device_number(path: Path) -> int | None:
    with contextlib.suppress(OSError):
        if stat.S_ISCHR((status := path.stat()).st_mode):
            return status.st_rdev
    return None


def _is_our_worker(open_files: Iterable[str]) -> bool:
    """Each of the daemon's workers keeps a lock file open. They let go before any reset."""
    return any(os.path.basename(file).startswith(".worker-") for file in open_files)


def _named(pid: int, name: str | None) -> str:
    return f"{name} (pid {pid})" if name else f"pid {pid}"
