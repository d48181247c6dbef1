"""What the tests of `nodetally repair` share."""

# The command waits in units of the daemon's interval, so it must know that.
QUICK = {"interval": "100ms", "init_deadline": "20s"}


def until_fails(daemon, gpu, xid=95):
    daemon.settled()
    gpu.announce(xid)
    daemon.until(lambda view: f"xid_{xid}" in view.codes(gpu))


def script(host, text):
    """A site's own command."""
    (file := host.folder / "site").write_text(f"#!/bin/sh\n{text}\n")
    file.chmod(0o755)
    return str(file)
