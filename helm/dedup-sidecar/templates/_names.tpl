{{/* Short enough that a CronJob or a StatefulSet can add its suffixes. */}}
{{- define "dedup-sidecar.fullname" -}}
{{- $usual := ternary .Release.Name (printf "%s-dedup-sidecar" .Release.Name) (contains "dedup-sidecar" .Release.Name) -}}
{{- $name := .Values.fullnameOverride | default $usual -}}
{{- if gt (len $name) 44 -}}
{{- printf "%s-%s" (trunc 37 $name | trimSuffix "-") (sha256sum $name | trunc 6) -}}
{{- else -}}
{{- $name -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.releaseLabels" -}}
app.kubernetes.io/name: dedup-sidecar
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end -}}

{{- define "dedup-sidecar.selectorLabels" -}}
{{ include "dedup-sidecar.releaseLabels" . }}
app.kubernetes.io/component: server
{{- end -}}

{{/* An object's metadata. Takes `root`, and optionally `suffix`, `labels` and `annotations`. */}}
{{- define "dedup-sidecar.metadata" -}}
{{- $labels := include "dedup-sidecar.releaseLabels" .root | fromYaml -}}
{{- $_ := set $labels "app.kubernetes.io/version" .root.Chart.AppVersion -}}
{{- $_ := set $labels "app.kubernetes.io/managed-by" .root.Release.Service -}}
{{- $_ := set $labels "helm.sh/chart" (printf "dedup-sidecar-%s" .root.Chart.Version | replace "+" "_") -}}
metadata:
  name: {{ print (include "dedup-sidecar.fullname" .root) (.suffix | default "") | quote }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels: {{- merge $labels (.labels | default dict) | toYaml | nindent 4 }}
  {{- with .annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end -}}

{{- define "dedup-sidecar.image" -}}
{{- $image := .Values.image -}}
{{- if $image.digest -}}
{{- printf "%s@%s" $image.repository $image.digest -}}
{{- else -}}
{{- printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) -}}
{{- end -}}
{{- end -}}

{{/* The archive job's image, which has pyarrow. */}}
{{- define "dedup-sidecar.archiveImage" -}}
{{- $own := .Values.archive.image -}}
{{- $repository := $own.repository | default .Values.image.repository -}}
{{- if $own.digest -}}
{{- printf "%s@%s" $repository $own.digest -}}
{{- else -}}
{{- printf "%s:%s" $repository ($own.tag | default (print (.Values.image.tag | default .Chart.AppVersion) "-archive")) -}}
{{- end -}}
{{- end -}}

{{/* The Secret with the admin token; empty if there is none. */}}
{{- define "dedup-sidecar.adminSecret" -}}
{{- if .Values.adminToken.enabled -}}
{{- .Values.adminToken.existingSecret | default (print (include "dedup-sidecar.fullname" .) "-admin-token") -}}
{{- end -}}
{{- end -}}

{{/* Not empty if servers take their configuration from this release, whichever chart makes their pods. */}}
{{- define "dedup-sidecar.hasServers" -}}
{{- if or (ne .Values.mode "none") .Values.overlay }}true{{ end -}}
{{- end -}}

{{/* The folder of each host that has the state folder and the retained records. */}}
{{- define "dedup-sidecar.hostFolder" -}}
{{- $own := .Values.overlay | default (printf "%s/%s" .Release.Namespace (include "dedup-sidecar.fullname" .)) -}}
{{- printf "%s/%s" .Values.persistence.hostPath $own | clean -}}
{{- end -}}

{{/* The kind of the server's workload; empty if the chart makes none. */}}
{{- define "dedup-sidecar.kind" -}}
{{- if eq .Values.mode "node" -}}
DaemonSet
{{- else if eq .Values.mode "gateway" -}}
{{- ternary "StatefulSet" "Deployment" .Values.persistence.enabled -}}
{{- end -}}
{{- end -}}

{{/* The name of the volume that has the state folder; empty if there is none. */}}
{{- define "dedup-sidecar.stateVolume" -}}
{{- if .Values.persistence.enabled -}}
{{- ternary .Values.persistence.volumeName "state" (eq .Values.mode "sidecar") -}}
{{- end -}}
{{- end -}}

{{/*
Where retained records are written: `claim` (retain.existingClaim), `state` (the state folder's volume) or `emptyDir`.
Empty if none are retained.
*/}}
{{- define "dedup-sidecar.retainVolume" -}}
{{- if .Values.retain.enabled -}}
{{- if .Values.retain.existingClaim -}}
claim
{{- else -}}
{{- empty (include "dedup-sidecar.stateVolume" .) | ternary "emptyDir" "state" -}}
{{- end -}}
{{- end -}}
{{- end -}}

{{/* The bucket that retained records move to; empty if there is none. */}}
{{- define "dedup-sidecar.bucket" -}}
{{- if .Values.retain.enabled }}{{ .Values.retain.url | default "" }}{{ end -}}
{{- end -}}

{{/* The names of the listeners that take records, as a JSON list. */}}
{{- define "dedup-sidecar.listeners" -}}
{{- $names := list -}}
{{- range $name, $listener := omit .Values.listen "admin" "ipFamily" -}}
{{- if $listener.enabled }}{{ $names = append $names $name }}{{ end -}}
{{- end -}}
{{- $grpcIsUnset := not (kindIs "bool" .Values.listen.grpc.enabled) -}}
{{- if and $grpcIsUnset (not .Values.overlay) (or (empty $names) (eq .Values.mode "sidecar")) -}}
{{- $names = append $names "grpc" -}}
{{- end -}}
{{- toJson $names -}}
{{- end -}}

{{/* The ports that take records, as a map from their names. */}}
{{- define "dedup-sidecar.ports" -}}
{{- $ports := dict -}}
{{- range $name := include "dedup-sidecar.listeners" . | fromJsonArray -}}
{{- $listener := get $.Values.listen $name -}}
{{- $_ := set $ports $name $listener.port -}}
{{- with $listener.httpPort }}{{ $_ := set $ports "otlp-http" . }}{{ end -}}
{{- end -}}
{{- toYaml $ports -}}
{{- end -}}
