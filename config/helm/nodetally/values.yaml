# Build the image from the Dockerfile, and push it.
image:
  repository: nodetally
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Take one bad GPU out of nvidia.com/gpu, and leave the others at work. NVIDIA's device plugin must
# then be told to register with this pod: see "One bad GPU costs one GPU" in docs/kubernetes.md.
devicePlugin:
  enabled: false
  # Most kubelets keep device-plugins/ here even when their other files lie elsewhere.
  kubeletDir: /var/lib/kubelet

# Close a node to new pods while it has a proven fault, a cordon or a pause.
# One bad GPU then closes the whole node. Read "The taint" in docs/kubernetes.md first.
taint: false
# nodetally/unhealthy if empty.
taintKey: ""

# Experimental: hand out the GPUs through Dynamic Resource Allocation. See docs/dra.md.
dra:
  enabled: false
  # Offer each GPU as so many shares, up to 32. A node can have 128 in all.
  shards: 1
  # A cluster has one class gpu.nodetally.io, so a second release must do without.
  deviceClass: true
  # Where to put the example claims; nowhere if empty.
  exampleNamespace: default

# The kubelet's --root-dir. It says there which pod has which GPU.
kubeletDir: /var/lib/kubelet

# How the daemon reaches the drivers.
#   host     It is privileged and root, and loads the host's libraries. It starts though a driver
#            is broken or absent.
#   runtime  It is unprivileged, and NVIDIA's runtime mounts the driver. That runtime cannot start
#            it while the driver is broken, and the node's condition is then Unknown.
driverAccess: host
runtimeClassName: ""
# Where the host keeps NVIDIA's driver, if that is none of the places in docs/kubernetes.md.
driverRoot: ""

# Read the kernel log: true or false. That takes a privileged root, so the default is true with
# `driverAccess: host` and false with `runtime`.
kernelLog: null

# A Secret with the key `token`, which every request but the kubelet's probes must then present.
tokenSecret: ""
# A Secret of the type kubernetes.io/tls, with which the daemon then serves HTTPS.
tlsSecret: ""

# For `driverAccess: runtime`: groups that own device files on the host, such as video and render.
supplementalGroups: []

# The text of config.toml.
settings: ""
# Further variables for the daemon, as in a pod's `env`. They beat `settings`.
env: []

# The pods keep to Linux nodes in any case.
nodeSelector: {}
priorityClassName: system-node-critical
resources:
  requests: {cpu: 10m, memory: 128Mi}
  limits: {memory: 1Gi}

# Both need the Prometheus operator. `labels` are those by which your Prometheus selects them.
podMonitor:
  enabled: false
  labels: {}
  # Also scrape /metrics/dcgm, as the job nodetally-dcgm.
  dcgm: false
  # false names a GPU's user there `exported_pod`, as dcgm-exporter's own chart does by default.
  dcgmHonorLabels: true
  # With tlsSecret, how Prometheus checks the certificate: a PodMonitor's `tlsConfig`.
  tlsConfig: {}
prometheusRule:
  enabled: false
  labels: {}
