"""The code that runs in worker processes. Internal: nothing here is a public interface.

It imports only the standard library and a vendor's binding, never the daemon.
"""
