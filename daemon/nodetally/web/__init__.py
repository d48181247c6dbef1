"""The HTTP API. Requests read a snapshot; none reaches a device."""
