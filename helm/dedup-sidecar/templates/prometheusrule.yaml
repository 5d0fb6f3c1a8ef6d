{{- if .Values.prometheusRule.enabled }}
{{- $ours := printf "job=%q, namespace=%q" (include "dedup-sidecar.fullname" .) .Release.Namespace }}
{{- $group := (.Files.Get "files/alerts.yaml" | fromYaml).groups | first }}
{{- $unknown := .Values.prometheusRule.disabled }}
{{- $rules := list }}
{{- range $group.rules }}
{{- if has .alert $unknown }}
{{- $unknown = without $unknown .alert }}
{{- else }}
{{- $annotations := .annotations }}
{{- with $.Values.prometheusRule.runbookBaseUrl }}
{{- $_ := set $annotations "runbook_url" (printf "%s/%s" (trimSuffix "/" .) $annotations.runbook_url) }}
{{- end }}
{{- $rules = append $rules (set . "expr" (replace `job="dedup-sidecar"` $ours .expr)) }}
{{- end }}
{{- end }}
{{- with $unknown }}{{ fail (printf "prometheusRule.disabled: no alert is named %q" (first .)) }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "dedup-sidecar.metadata" (dict "root" . "labels" .Values.prometheusRule.labels) }}
spec:
  groups: {{- set $group "rules" $rules | list | toYaml | nindent 4 }}
{{- end }}
