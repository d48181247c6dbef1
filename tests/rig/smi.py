"""A stand-in for nvidia-smi's `-r` and `-pm`, from its manual and the messages of release 550.

It is not from a device. The program on the PATH only hands its arguments to the test's process,
where the fake cards are. The manual gives the exit statuses and when a reset is refused; that a
refusal for another client exits 255 is from operators' reports.
"""

import argparse
import json
import os
import socketserver
import sys
import tempfile
import threading
from collections import Counter
from pathlib import Path

from rig.daemon import exists

_PROGRAM = """#!{python} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as test:
    test.connect({path!r})
    test.sendall(json.dumps([os.getpid(), *sys.argv[1:]]).encode() + b"\\n")
    status, text = json.load(test.makefile())
print(text)
sys.exit(status)
"""
_AMPERE = 8


class Smi:
    """`during` is called inside a reset. What it returns, if anything, is the status and text."""

    def __init__(self, host, stack):
        self.host, self.during = host, lambda cards: None
        # The arguments of each call, the cards of each reset that began, and who asked for those.
        self.calls, self.resets, self.pids = [], [], []
        # Programs that have every GPU open, as DCGM does.
        self.monitors, self.has_fabric_manager = [], True
        # A socket's path must be short.
        path = f"{stack.enter_context(tempfile.TemporaryDirectory())}/smi"
        (folder := host.folder / "bin").mkdir(exist_ok=True)
        (folder / "nvidia-smi").write_text(_PROGRAM.format(python=sys.executable, path=path))
        (folder / "nvidia-smi").chmod(0o755)
        self.env = {"PATH": f"{folder}:{Path(sys.executable).parent}:{os.defpath}"}
        answer = self._answer

        class Handler(socketserver.StreamRequestHandler):
            def handle(self):
                pid, *arguments = json.loads(self.rfile.readline())
                reply = json.dumps(answer(pid, arguments)).encode()
                if exists(pid):
                    self.wfile.write(reply)

        server = stack.enter_context(socketserver.ThreadingUnixStreamServer(path, Handler))
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        stack.callback(server.shutdown)

    def _answer(self, pid, arguments):
        self.calls.append(arguments)
        parser = argparse.ArgumentParser(exit_on_error=False, allow_abbrev=False)
        parser.add_argument("-r", "--gpu-reset", nargs="?", const="flr", choices=["flr", "bus"])
        parser.add_argument("-pm", "--persistence-mode", choices=["0", "1"])
        parser.add_argument("-i", "--id")
        parser.add_argument("--query-gpu", choices=["persistence_mode"])
        parser.add_argument("--format", choices=["csv,noheader"])
        given, unknown = parser.parse_known_args(arguments)
        if unknown:
            return 2, "Invalid combination of input arguments."
        cards = self.host.nvml.listed
        if given.id is not None:
            known = {name: card for card in cards for name in (card.uuid, card.id)}
            if not all(cards := [known.get(name) for name in given.id.split(",")]):
                return 6, "No devices were found"
        if given.query_gpu:
            modes = ("Enabled" if card.values.get("persistence") else "Disabled" for card in cards)
            return 0, "\n".join(modes)
        if given.persistence_mode:
            for card in cards:
                card.set(persistence=int(given.persistence_mode))
            return 0, "All done."
        return self._refusal(cards) or self._reset(pid, cards)

    def _refusal(self, cards):
        for card in cards:
            values = card.values
            if values.get("virtualization") == 2 and values.get("mig"):
                return 3, f"Resetting GPU {values['bus_id']} is not supported."
            major = values["capability_major"]
            is_alone = major > _AMPERE or (major == _AMPERE and self.has_fabric_manager)
            linked = {other for other in self.host.nvml.listed if other.values.get("field91")}
            if card in linked and not is_alone and not linked <= {*cards}:
                return 255, "The specified devices do not meet the reset criterion."
            if self._is_attached() or values.get("processes") or values.get("persistence"):
                lines = ("The following GPUs could not be reset:", f"  GPU {values['bus_id']}:")
                return 255, "\n".join(lines) + " In use by another client"
        return None

    def _is_attached(self):
        """Any process that has NVML open holds every GPU."""
        opened = Counter(pid for pid, _ in self.host.nvml.calls("init"))
        opened.subtract(pid for pid, _ in self.host.nvml.calls("shutdown"))
        return self.monitors or any(map(exists, +opened))

    def _reset(self, pid, cards):
        self.pids.append(pid)
        self.resets.append([card.id for card in cards])
        for card in cards:
            # A row that could not be remapped stays so.
            card.set(field230=0, remap_pending=0, ecc_uncorrected=0).repair()
        done = "\n".join(f"GPU {card.values['bus_id']} was successfully reset." for card in cards)
        return self.during(cards) or (0, done)
