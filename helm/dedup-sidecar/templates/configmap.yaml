{{- if ne .Values.mode "none" }}
{{- include "dedup-sidecar.check" . }}
{{- $server := printf "%s\n" (include "dedup-sidecar.config" .) }}
{{- $tenants := printf "%s\n" (dict "tenants" .Values.tenants | toYaml) }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
data: {{- dict "chart-server.yaml" $server "chart-tenants.yaml" $tenants | toYaml | nindent 2 }}
{{- end }}
