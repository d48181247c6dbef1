"""Booting a Debian root under qemu."""

from rig.programs import output, program


def boot_command(root, *flags):
    """Make a disk of `root`, and return the command that boots it into its guest.service.

    The command is to be run in the folder above `root`.
    """
    output(program("mke2fs"), "-q", "-t", "ext4", "-d", root, root.with_name("disk.img"), "4G")
    machine = "-accel tcg -smp 2 -display none -no-reboot"
    options = "root=/dev/vda rw console=ttyS0 quiet panic=-1 net.ifnames=0"
    return [
        program("qemu-system-x86_64"),
        *machine.split(),
        *("-drive", "file=disk.img,format=raw,if=virtio,cache=unsafe"),
        *("-kernel", *root.glob("boot/vmlinuz-*"), "-initrd", *root.glob("boot/initrd.img-*")),
        *("-append", f"{options} systemd.unit=guest.service", *flags),
    ]
