{{- /* `helm upgrade --reuse-values` brings no defaults for the values that a release has added. */ -}}
{{- $relay := .Values.devicePlugin | default dict -}}
{{- /* It does bring the old default of dra.kubeletDir, which must not beat a kubeletDir that is set. */ -}}
{{- $kubeletDirs := without (compact (list .Values.dra.kubeletDir .Values.kubeletDir)) "/var/lib/kubelet" -}}
{{- $kubeletDir := first $kubeletDirs | default "/var/lib/kubelet" -}}
{{- $onHost := eq .Values.driverAccess "host" -}}
{{- $kernelLog := ternary .Values.kernelLog $onHost (kindIs "bool" .Values.kernelLog) -}}
{{- $asRoot := or $onHost $kernelLog -}}
{{- $scheme := ternary "HTTPS" "HTTP" (not (empty .Values.tlsSecret)) -}}
{{- if and $relay.enabled .Values.dra.enabled -}}
{{- fail "devicePlugin.enabled and dra.enabled exclude each other: each would hand out the same GPUs" -}}
{{- end -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nodetally.labels" . | nindent 4 }}
data:
  config.toml: {{ .Values.settings | quote }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "nodetally.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "nodetally.labels" . | nindent 6 }}
  updateStrategy:
    rollingUpdate: {maxUnavailable: 25%}
  template:
    metadata:
      labels: {{- include "nodetally.labels" . | nindent 8 }}
      annotations:
        kubectl.kubernetes.io/default-container: daemon
        # Settings are read at the start, so a change must restart the pods.
        checksum/settings: {{ .Values.settings | sha256sum }}
    spec:
      serviceAccountName: {{ .Release.Name }}
      # Only the adapter gets a token.
      automountServiceAccountToken: false
      enableServiceLinks: false
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      priorityClassName: {{ .Values.priorityClassName | quote }}
      nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (.Values.nodeSelector | default dict) | toJson }}
      # The GPU Operator sets these labels to have the driver's clients leave the node for a while.
      # A node without them matches too.
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
              - matchExpressions:
                  {{- range list "dcgm-exporter" "client" }}
                  - key: nvidia.com/gpu.deploy.{{ . }}
                    operator: NotIn
                    values: [paused-for-driver-upgrade, paused-for-mig-change]
                  {{- end }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext:
        supplementalGroups: {{ toJson .Values.supplementalGroups }}
      tolerations:
        - operator: Exists
      terminationGracePeriodSeconds: 10
      {{- if not $asRoot }}
      initContainers:
        # The host's folder belongs to root, as do the locks of a daemon that was root. Let the
        # daemon's group write to them.
        - name: folders
          {{- include "nodetally.image" . | nindent 10 }}
          command:
            - sh
            - -ec
            - |
              for path in /state /state/.daemon /state/.worker-*; do
                if [ -e "$path" ] && [ ! -L "$path" ]; then chgrp 10001 "$path"; chmod g+rw "$path"; fi
              done
          securityContext:
            runAsUser: 0
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN, FOWNER]}
          volumeMounts:
            - {name: state, mountPath: /state}
      {{- end }}
      containers:
        - name: daemon
          {{- include "nodetally.image" . | nindent 10 }}
          env:
            - name: NODETALLY_NODE
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - {name: NODETALLY_HOST_ROOT, value: /host}
            # This pod sees every card, so one that the library does not list is missing.
            - {name: NODETALLY_CONTAINER, value: "false"}
            - {name: NODETALLY_KERNEL_LOG, value: {{ $kernelLog | quote }}}
            {{- include "nodetally.accessEnv" . | nindent 12 }}
            {{- if .Values.tlsSecret }}
            - {name: NODETALLY_TLS_KEY_FILE, value: /etc/nodetally-tls/tls.key}
            {{- end }}
            {{- if $asRoot }}
            - {name: NODETALLY_POD_RESOURCES_SOCKET, value: /run/pod-resources/kubelet.sock}
            {{- end }}
            {{- with .Values.driverRoot }}
            - {name: NODETALLY_PROBES__NVIDIA__DRIVER_ROOT, value: {{ quote . }}}
            {{- end }}
            {{- if $onHost }}
            # The host's /dev lacks the files of a driver that runs in a container.
            - {name: NODETALLY_COPY_DEVICE_FILES, value: "true"}
            # Keeps NVIDIA's runtime out of it, which would refuse the pod while the driver is broken.
            - {name: NVIDIA_VISIBLE_DEVICES, value: void}
            {{- else }}
            - {name: NVIDIA_VISIBLE_DEVICES, value: all}
            {{- end }}
            {{- range .Values.env }}
            - {{ toJson . }}
            {{- end }}
          ports:
            - {name: http, containerPort: 24790}
          # Not /readyz: a node whose driver has failed must neither hold up a rollout nor go unscraped.
          startupProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 30
          livenessProbe:
            httpGet: {path: /healthz, port: http, scheme: {{ $scheme }}}
          resources: {{ toJson .Values.resources }}
          securityContext:
            {{- if $asRoot }}
            # Kubernetes has no other way to admit device files.
            privileged: true
            runAsUser: 0
            runAsGroup: 10001
            readOnlyRootFilesystem: true
            {{- else }}
            {{- include "nodetally.unprivileged" . | nindent 12 }}
            {{- end }}
          volumeMounts:
            - {name: settings, mountPath: /etc/nodetally, readOnly: true}
            - {name: state, mountPath: /var/lib/nodetally}
            {{- include "nodetally.accessMounts" (list . "tls") | indent 12 }}
            {{- if $asRoot }}
            - {name: pod-resources, mountPath: /run/pod-resources, readOnly: true}
            {{- end }}
            {{- if $onHost }}
            # A driver's container may be mounted below /run after this pod has started.
            - {name: root, mountPath: /host, readOnly: true, mountPropagation: HostToContainer}
            {{- else }}
            - {name: sys, mountPath: /host/sys, readOnly: true}
            - {name: proc, mountPath: /host/proc, readOnly: true}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            # With `processes`, the names in these say which pod and container uses a GPU.
            - {name: pod-logs, mountPath: /host/var/log/pods, readOnly: true}
            - {name: container-logs, mountPath: /host/var/log/containers, readOnly: true}
            {{- end }}
        - name: adapter
          {{- include "nodetally.image" . | nindent 10 }}
          args:
            - kubernetes
            - --node-name=$(NODE_NAME)
            {{- if .Values.taint }}
            - --taint
            {{- with .Values.taintKey }}
            - {{ printf "--taint-key=%s" . | quote }}
            {{- end }}
            {{- end }}
            {{- if .Values.dra.enabled }}
            - --dra
            - --shards={{ .Values.dra.shards }}
            - --host-root=/host
            {{- end }}
          env:
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            {{- include "nodetally.accessEnv" . | nindent 12 }}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
            limits: {memory: 256Mi}
          {{- if .Values.dra.enabled }}
          securityContext: {{ include "nodetally.plainRoot" . }}
          {{- else }}
          securityContext: {{- include "nodetally.unprivileged" . | nindent 12 }}
          {{- end }}
          volumeMounts:
            - {name: token, mountPath: /var/run/secrets/kubernetes.io/serviceaccount, readOnly: true}
            {{- include "nodetally.accessMounts" (list . "certificate") | indent 12 }}
            {{- if .Values.dra.enabled }}
            - {name: plugins, mountPath: /host/var/lib/kubelet/plugins_registry}
            - {name: runtime-cdi, mountPath: /host/run/cdi}
            - {name: static-cdi, mountPath: /host/etc/cdi, readOnly: true}
            - {name: dev, mountPath: /host/dev, readOnly: true}
            {{- end }}
        {{- if $relay.enabled }}
        - name: device-plugin
          {{- include "nodetally.image" . | nindent 10 }}
          args: [device-plugin]
          env:
            {{- include "nodetally.accessEnv" . | nindent 12 }}
          resources:
            requests: {cpu: 5m, memory: 64Mi}
            limits: {memory: 256Mi}
          securityContext: {{ include "nodetally.plainRoot" . }}
          volumeMounts:
            - {name: device-plugins, mountPath: /var/lib/kubelet/device-plugins}
            {{- include "nodetally.accessMounts" (list . "certificate") | indent 12 }}
        {{- end }}
      volumes:
        - {name: settings, configMap: {name: {{ .Release.Name }}}}
        - {name: state, hostPath: {path: /var/lib/nodetally, type: DirectoryOrCreate}}
        {{- if or .Values.dra.enabled (not $onHost) }}
        - {name: dev, hostPath: {path: /dev, type: Directory}}
        {{- end }}
        {{- if $asRoot }}
        - name: pod-resources
          hostPath: {path: {{ printf "%s/pod-resources" $kubeletDir | quote }}}
        {{- end }}
        {{- if $relay.enabled }}
        - name: device-plugins
          hostPath:
            path: {{ printf "%s/device-plugins" ($relay.kubeletDir | default "/var/lib/kubelet") | quote }}
            type: Directory
        {{- end }}
        {{- with .Values.tokenSecret }}
        - {name: api-token, secret: {secretName: {{ quote . }}, items: [{key: token, path: token}]}}
        {{- end }}
        {{- with .Values.tlsSecret }}
        - {name: tls, secret: {secretName: {{ quote . }}}}
        - {name: certificate, secret: {secretName: {{ quote . }}, items: [{key: tls.crt, path: tls.crt}]}}
        {{- end }}
        {{- if $onHost }}
        - {name: root, hostPath: {path: /, type: Directory}}
        {{- else }}
        - {name: sys, hostPath: {path: /sys, type: Directory}}
        - {name: proc, hostPath: {path: /proc, type: Directory}}
        - {name: pod-logs, hostPath: {path: /var/log/pods, type: DirectoryOrCreate}}
        - {name: container-logs, hostPath: {path: /var/log/containers, type: DirectoryOrCreate}}
        {{- end }}
        {{- if .Values.dra.enabled }}
        - name: plugins
          hostPath: {path: {{ printf "%s/plugins_registry" $kubeletDir | quote }}, type: Directory}
        - {name: static-cdi, hostPath: {path: /etc/cdi, type: DirectoryOrCreate}}
        - {name: runtime-cdi, hostPath: {path: /var/run/cdi, type: DirectoryOrCreate}}
        {{- end }}
        - name: token
          projected:
            sources:
              - serviceAccountToken: {path: token, expirationSeconds: 3600}
              - configMap: {name: kube-root-ca.crt, items: [{key: ca.crt, path: ca.crt}]}
              - downwardAPI: {items: [{path: namespace, fieldRef: {fieldPath: metadata.namespace}}]}
