"""The state folder: what the daemon remembers, and the marks that operators leave for it."""
