{{- define "nodetally.labels" -}}
app.kubernetes.io/name: nodetally
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "nodetally.image" -}}
image: "{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* For the objects that belong to no namespace. */}}
{{- define "nodetally.globalName" -}}
{{ .Release.Namespace }}-{{ .Release.Name }}
{{- end }}

{{- define "nodetally.unprivileged" -}}
runAsNonRoot: true
runAsUser: 10001
runAsGroup: 10001
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}

{{/* For a container that serves the kubelet in one of root's folders. It needs no capability. */}}
{{- define "nodetally.plainRoot" -}}
{{- $root := dict "runAsUser" 0 "runAsNonRoot" false -}}
{{ mergeOverwrite (include "nodetally.unprivileged" . | fromYaml) $root | toJson }}
{{- end }}

{{/* The daemon and its clients in the pod find each other, and the Secrets, by the same settings. */}}
{{- define "nodetally.accessEnv" -}}
# This takes IPv4 as well.
- {name: NODETALLY_LISTEN, value: "[::]:24790"}
{{- if .Values.tokenSecret }}
- {name: NODETALLY_TOKEN_FILE, value: /etc/nodetally-token/token}
{{- end }}
{{- if .Values.tlsSecret }}
- {name: NODETALLY_TLS_CERT_FILE, value: /etc/nodetally-tls/tls.crt}
{{- end }}
{{- end }}

{{/* Given the context, and the volume with the certificate. Only the daemon's holds the key too. */}}
{{- define "nodetally.accessMounts" -}}
{{- if (first .).Values.tokenSecret }}
- {name: api-token, mountPath: /etc/nodetally-token, readOnly: true}
{{- end }}
{{- if (first .).Values.tlsSecret }}
- {name: {{ last . }}, mountPath: /etc/nodetally-tls, readOnly: true}
{{- end }}
{{- end }}

{{/*
The metadata of an example claim, given the context and a name. A claim cannot be changed, so one for
another number of shards has another name.
*/}}
{{- define "nodetally.example" -}}
{{- $shards := int (first .).Values.dra.shards -}}
name: {{ (first .).Release.Name }}-{{ last . }}{{ if gt $shards 1 }}-{{ $shards }}{{ end }}
namespace: {{ (first .).Values.dra.exampleNamespace | quote }}
labels: {{- include "nodetally.labels" (first .) | nindent 2 }}
{{- end }}

{{/*
A claim for all of one GPU, given the number of shards and what selects it. Each shard has a request
of its own. For a `count`, the scheduler would try every order of a busy GPU's free shards.
*/}}
{{- define "nodetally.wholeGpu" -}}
{{- $shards := first . -}}
requests:
  {{- range $shard := until $shards }}
  - name: gpu{{ if $shard }}-{{ $shard }}{{ end }}
    exactly:
      deviceClassName: gpu.nodetally.io
      selectors:
        {{- if gt $shards 1 }}
        - cel: {expression: 'device.attributes["gpu.nodetally.io"].shard == {{ $shard }}'}
        {{- end }}
        {{- if not $shard }}
        {{- range rest $ }}
        - cel: {expression: {{ squote . }}}
        {{- end }}
        {{- end }}
  {{- end }}
{{- if gt $shards 1 }}
constraints:
  - matchAttribute: gpu.nodetally.io/uuid
{{- end }}
{{- end }}
