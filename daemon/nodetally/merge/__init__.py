"""The merge: pure functions from reports, host facts, settings and marks to a snapshot."""
