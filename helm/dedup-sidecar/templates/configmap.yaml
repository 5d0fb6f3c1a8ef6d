{{- if ne .Values.mode "none" }}
{{- include "dedup-sidecar.check" . }}
{{- $server := printf "%s\n" (include "dedup-sidecar.config" .) }}
{{- $tenants := include "dedup-sidecar.document" (dict "tenants" .Values.tenants) }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
data: {{- dict "chart-server.yaml" $server "chart-tenants.yaml" $tenants | toYaml | nindent 2 }}
{{- end }}
