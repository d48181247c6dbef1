"""A Debian guest under qemu with containerd and a real kubelet, which would change any other host.

Its one network is qemu's own, in which 10.0.2.2 is the loopback of the test. The test has no
other either, so `python -m rig.guest` fetches the guest's wheels beforehand.
"""

import contextlib
import hashlib
import io
import json
import shutil
import socket
import subprocess
import tarfile

from rig.daemon import eventually
from rig.programs import REPOSITORY, output, program, running
from rig.qemu import boot_command
from rig.wheels import PIP, download_for_debian, wheel

WHEELS = REPOSITORY / "build/guest-wheels"
IMAGE = "localhost/shell:1"
# A name in the API server's certificate.
SERVER, SERVER_ADDRESS = "kubernetes.default.svc", "10.0.2.2"
_UNIT = """
[Unit]
After=basic.target dbus.service
Wants=dbus.service
[Service]
ExecStart=/bin/bash /srv/shell.sh
"""
# Runs each line that comes from the second serial port.
_SHELL = """
exec <>/dev/ttyS1 >&0 2>&0
stty raw -echo
echo "status: 0"
while read -r line; do bash -ec "$line" </dev/null; printf '\\nstatus: %s\\n' $?; done
"""
_CONTAINERD = f"""
version = 2
[plugins."io.containerd.grpc.v1.cri"]
enable_cdi = true
sandbox_image = "{IMAGE}"
disable_apparmor = true
"""
_KUBELET = {
    "apiVersion": "kubelet.config.k8s.io/v1beta1",
    "kind": "KubeletConfiguration",
    "address": "127.0.0.1",
    "cgroupDriver": "cgroupfs",
    "makeIPTablesUtilChains": False,
    "resolvConf": "",
    "runtimeRequestTimeout": "10m",
    "syncFrequency": "10s",
}
_BOOT = f"""
modprobe -a virtio_net overlay
busybox ip link set lo up
busybox ip link set eth0 up
busybox ip address add 10.0.2.15/24 dev eth0
echo '{SERVER_ADDRESS} {SERVER}' >>/etc/hosts
systemd-run -u containerd -p Type=notify -p TimeoutStartSec=600 -p Delegate=yes containerd
ctr -n k8s.io images import /srv/image.tar
systemd-run -u kubelet kubelet --config=/srv/kubelet.json --kubeconfig=/srv/kubeconfig \
  --hostname-override=gpu-17 --node-ip=10.0.2.15
"""


def _tar(files, links=()):
    with tarfile.open(fileobj=(data := io.BytesIO()), mode="w") as archive:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size, member.mode = len(content), 0o755
            archive.addfile(member, io.BytesIO(content))
        for name, target in dict(links).items():
            member = tarfile.TarInfo(name)
            member.type, member.linkname = tarfile.SYMTYPE, target
            archive.addfile(member)
    return data.getvalue()


def _image(busybox):
    """Busybox, and links by which the guest's /usr runs where it is mounted. Also for sandboxes."""
    links = {"bin/sh": "busybox", "lib": "usr/lib", "lib64": "usr/lib64"}
    layer = _tar({"bin/busybox": busybox}, links)
    settings = {
        "architecture": "amd64",
        "os": "linux",
        "config": {"Cmd": ["/bin/busybox", "sleep", "inf"], "Env": ["PATH=/usr/bin:/bin"]},
        "rootfs": {"type": "layers", "diff_ids": [f"sha256:{hashlib.sha256(layer).hexdigest()}"]},
    }
    index = [{"Config": "config.json", "RepoTags": [IMAGE], "Layers": ["layer.tar"]}]
    parts = {"config.json": settings, "manifest.json": index}
    return _tar({"layer.tar": layer} | {n: json.dumps(part).encode() for n, part in parts.items()})


def fill(root, api):
    """Make the guest's files, with this source tree installed in /usr/local."""
    output("cp", "-a", REPOSITORY / "build/debian", root)
    containerd = (f"usr/bin/{name}" for name in ("containerd", "containerd-shim-runc-v2", "ctr"))
    for path in ("bin/busybox", "usr/sbin/runc", *containerd):
        shutil.copy(REPOSITORY / "build/containerd" / path, root / "usr/bin")
    shutil.copy(program("kubelet"), root / "usr/bin")
    site = root / "usr/local/lib/python3.11/dist-packages"
    only = ["--no-index", "--no-deps", "--only-binary=:all:", "--python-version=3.11"]
    output(*PIP, "install", "-q", *only, "--target", site, *WHEELS.iterdir())

    kubeconfig = json.loads(api.kubeconfig.read_text())
    cluster = {"server": f"https://{SERVER}:{api.port}", "certificate-authority": "/srv/ca.crt"}
    kubeconfig["clusters"][0]["cluster"] = cluster
    shutil.copy(api.folder / "certs/apiserver.crt", root / "srv/ca.crt")
    (root / "srv/image.tar").write_bytes(_image((root / "usr/bin/busybox").read_bytes()))
    for path, text in {
        "srv/kubeconfig": json.dumps(kubeconfig),
        "srv/kubelet.json": json.dumps(_KUBELET),
        "srv/shell.sh": _SHELL,
        "srv/boot.sh": _BOOT,
        "etc/containerd/config.toml": _CONTAINERD,
        "etc/systemd/system/guest.service": _UNIT,
    }.items():
        (root / path).parent.mkdir(exist_ok=True)
        (root / path).write_text(text)


class Guest:
    """A root shell."""

    def __init__(self, port):
        self._port = port
        self._answer("the boot")

    def run(self, command):
        """What one line of shell prints. It must succeed."""
        self._port.write(f"{command}\n")
        self._port.flush()
        return self._answer(command)

    def _answer(self, command):
        said = ""
        while not (line := self._port.readline()).startswith("status: "):
            assert line, "the guest has ended"
            said += line
        assert line.split() == ["status:", "0"], f"{command}: {said}"
        return said.strip()


@contextlib.contextmanager
def booted(root):
    """The guest, with its kubelet started."""
    port = root.with_name("serial")
    flags = "-cpu max -m 2560 -nic user,model=virtio-net-pci -serial stdio"
    command = boot_command(root, *flags.split(), "-serial", f"unix:{port.name},server=on")
    with (
        running(root.with_name("console.log"), *command, cwd=root.parent, stdin=subprocess.DEVNULL),
        socket.socket(socket.AF_UNIX) as serial,
    ):
        eventually(lambda: serial.connect_ex(str(port)) == 0)
        serial.settimeout(900)
        guest = Guest(serial.makefile("rw", errors="replace"))
        try:
            guest.run("bash -e /srv/boot.sh")
            yield guest
        finally:
            logs = guest.run("journalctl -n 300 -o cat; tail -n 60 /var/log/pods/*/*/*.log || true")
            root.with_name("guest.log").write_text(logs)


if __name__ == "__main__":
    shutil.rmtree(WHEELS, ignore_errors=True)
    download_for_debian(WHEELS, f"{wheel(WHEELS)}[kubernetes]")
