{{- $dashboard := .Values.dashboard }}
{{- if $dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-dashboard" "labels" $dashboard.labels "annotations" $dashboard.annotations) }}
data:
  dedup-sidecar.json: | {{- .Files.Get "files/dashboard.json" | trim | nindent 4 }}
{{- end }}
