"""`nodetally repair`: resetting a card, and returning it to service once it is proven to work.

This is the only code that changes a device. It runs as root, and as a client of the daemon.
"""
