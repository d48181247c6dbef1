"""`nodetally device-plugin`: a vendor's device plugin, passed to the kubelet with our verdicts.

`registry` takes the plugins' registrations, and `relay` keeps ours with the kubelet. `resource`
passes one plugin's calls through, and `health` decides which of its devices are withdrawn.
"""
