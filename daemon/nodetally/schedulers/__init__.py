"""Code that acts on a scheduler. It knows the daemon only through `nodetally.client`."""
