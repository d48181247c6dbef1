apiVersion: v2
name: nodetally
description: Tells Kubernetes which accelerators of each node can take work
type: application
version: 0.3.0
appVersion: "0.3.0"
# From here on a pod's token names its node, by which the account is confined.
kubeVersion: ">=1.30.0-0"
