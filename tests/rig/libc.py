"""A slow disk, a wall clock that can be set and a lack of tasks. A process needs `env`."""

from rig.daemon import eventually
from rig.libraries import build

FOR_EVER = 10**9


class Libc:
    """Steers fakes/libc.c."""

    def __init__(self, host):
        self.folder = host.folder / "libc"
        self.folder.mkdir()
        self.env = {"LD_PRELOAD": str(build("libc")), "FAKE_LIBC": str(self.folder)}

    def set(self, **values):
        """See fakes/libc.c for the names."""
        for name, value in values.items():
            (draft := self.folder / "draft").write_text(str(value))
            draft.replace(self.folder / name)

    def entered(self, call):
        """Wait until a process is held up in a call."""
        eventually((self.folder / f"{call}.entered").exists)
