"""`nodetally device-plugin`: a vendor's device plugin, passed to the kubelet with our verdicts.

`relay` takes the plugins' registrations and keeps ours with the kubelet. `resource` passes one
plugin's calls through, and `health` decides which of its devices are withdrawn.
"""
