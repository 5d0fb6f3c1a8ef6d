{{- if include "dedup-sidecar.hasServers" . }}
{{- include "dedup-sidecar.check" . }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
data: {{- include "dedup-sidecar.files" . | nindent 2 }}
{{- end }}
