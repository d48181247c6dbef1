# Build the image from the Dockerfile, push it, and put its name in both `image` lines.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: nodetally
  labels: {app.kubernetes.io/name: nodetally}
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: nodetally}
  # A node whose driver has failed is never ready, and must not hold up the rest.
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {app.kubernetes.io/name: nodetally}
    spec:
      # On NVIDIA nodes whose default runtime does not mount the driver:
      # runtimeClassName: nvidia
      # That runtime cannot start a pod without a driver, so keep to the nodes that have one:
      # nodeSelector: {feature.node.kubernetes.io/pci-0302_10de.present: "true"}
      automountServiceAccountToken: false
      enableServiceLinks: false
      priorityClassName: system-node-critical
      tolerations:
        - operator: Exists
      terminationGracePeriodSeconds: 10
      initContainers:
        # Host folders belong to root. Let the daemon's group write to these two.
        - name: folders
          image: nodetally:0.3.0
          command: [sh, -ec, "chgrp 10001 /state /features; chmod g+w /state /features"]
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: state, mountPath: /state}
            - {name: features, mountPath: /features}
      containers:
        - name: nodetally
          image: nodetally:0.3.0
          env:
            - name: NODETALLY_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NODETALLY_HOST_ROOT, value: /host}
            # This pod is given every card, so one that the library does not list is missing.
            - {name: NODETALLY_CONTAINER, value: "false"}
            - {name: NODETALLY_FEATURE_FILE, value: /features/nodetally}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
          ports:
            - {name: http, containerPort: 24790}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http}
          # Scrape pods, not ready endpoints: this fails just when there is most to see.
          readinessProbe:
            httpGet: {path: /readyz, port: http}
          resources:
            requests: {cpu: 10m, memory: 128Mi}
            limits: {memory: 1Gi}
          # To read the kernel log, replace this with {privileged: true, runAsUser: 0}.
          securityContext:
            runAsNonRoot: true
            runAsUser: 10001
            runAsGroup: 10001
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
          volumeMounts:
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            - {name: state, mountPath: /var/lib/nodetally}
            - {name: features, mountPath: /features}
      volumes:
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        - {name: state, hostPath: {path: /var/lib/nodetally, type: DirectoryOrCreate}}
        - name: features
          hostPath: {path: /etc/kubernetes/node-feature-discovery/features.d, type: DirectoryOrCreate}
