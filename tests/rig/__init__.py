"""A fake host under the real daemon: sysfs trees, and vendors' libraries built from C.

All of it is reconstructed from headers and documentation. None of it is a capture of a device.
"""
