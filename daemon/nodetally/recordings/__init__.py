"""A host in a file: `nodetally capture` writes one, and `nodetally replay` judges one.

`recording` defines the shape that the other modules share. `capture` makes it from this host, with
`tapes`, `kernel_lines`, `anonymous` and `summary`. `inputs` makes it from a file, with `dmesg` and
`added_log` for a kernel log. `replay` runs the daemon's own engine on it, with `tree` as the host
and `probes` as the workers.
"""
