{{- if ne .Values.mode "none" }}
{{- include "dedup-sidecar.check" . }}
{{- $server := printf "%s\n" (include "dedup-sidecar.config" .) }}
{{- $document := dict "tenants" .Values.tenants }}
{{- $tenants := printf "%s\n" (toYaml $document) }}
{{- /* Helm deletes the first text from its output, and leaves the second unquoted. Its JSON escapes both. */}}
{{- if regexMatch `<no value>|<<` $tenants }}{{ $tenants = printf "%s\n" (toPrettyJson $document) }}{{ end }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
data: {{- dict "chart-server.yaml" $server "chart-tenants.yaml" $tenants | toYaml | nindent 2 }}
{{- end }}
