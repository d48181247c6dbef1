{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "nodetally.labels" . | fromYaml | merge (dict) .Values.podMonitor.labels | toJson }}
spec:
  selector:
    matchLabels: {{- include "nodetally.labels" . | nindent 6 }}
  # The rules expect the job to be called nodetally.
  jobLabel: app.kubernetes.io/name
  podMetricsEndpoints:
    {{- $monitor := .Values.podMonitor }}
    {{- range $path := compact (list "/metrics" (ternary "/metrics/dcgm" "" (default false $monitor.dcgm))) }}
    {{- $isDcgm := ne $path "/metrics" }}
    - port: http
      path: {{ $path }}
      # A series names the pod that uses a GPU. Prometheus would put our own pod's name there.
      honorLabels: {{ or (not $isDcgm) (dig "dcgmHonorLabels" true $monitor) }}
      {{- with $.Values.tokenSecret }}
      authorization: {credentials: {name: {{ quote . }}, key: token}}
      {{- end }}
      {{- if $.Values.tlsSecret }}
      scheme: https
      tlsConfig: {{ $monitor.tlsConfig | default dict | toJson }}
      {{- end }}
      relabelings:
        - {action: replace, sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: instance}
        {{- if $isDcgm }}
        # In one job, the two scrapes would write the same `up` series.
        - {action: replace, replacement: nodetally-dcgm, targetLabel: job}
        {{- end }}
    {{- end }}
{{- end }}
{{- if .Values.prometheusRule.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  namespace: {{ .Release.Namespace }}
  labels: {{ include "nodetally.labels" . | fromYaml | merge (dict) .Values.prometheusRule.labels | toJson }}
spec: {{- .Files.Get "rules.yml" | nindent 2 }}
{{- end }}
