# Build the image from the Dockerfile, and push it.
image:
  repository: nodetally
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Close a node to new pods while it has a proven fault, a cordon or a pause.
# One bad GPU then closes the whole node.
taint: false

# Hand out the GPUs through Dynamic Resource Allocation: see docs/dra.md. It needs Kubernetes 1.34.
dra:
  enabled: false
  # Offer each GPU as so many shares, up to 32. A node can have 128 in all.
  shards: 1
  kubeletDir: /var/lib/kubelet
  # A cluster has one class gpu.nodetally.io, so a second release must do without.
  deviceClass: true
  # Where to put the example claims; nowhere if empty.
  exampleNamespace: default

# Read the kernel log. The daemon then runs as root.
kernelLog: false

# How the daemon reaches the drivers.
#   host     It is privileged, and loads the host's libraries. It starts though a driver is broken.
#   runtime  It is unprivileged, and NVIDIA's runtime mounts the driver. That runtime cannot start
#            it while the driver is broken, and the node's condition is then Unknown.
driverAccess: host
runtimeClassName: ""

# Groups that own device files on the host, such as video and render for MetaX and AMD.
supplementalGroups: []

# The text of config.toml.
settings: ""

nodeSelector: {}
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 128Mi}
  limits: {memory: 1Gi}

# Both need the Prometheus operator. `labels` are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
prometheusRule:
  enabled: false
  labels: {}
