{{- /* Both monitors give their targets the job that this release's alerts select. */}}
{{- $job := list (dict "action" "replace" "targetLabel" "job" "replacement" (include "dedup-sidecar.fullname" .)) }}
{{- if .Values.serviceMonitor.enabled }}
{{- if not (include "dedup-sidecar.kind" .) }}{{ fail "sidecars have no Service; use podMonitor, not serviceMonitor" }}{{ end }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "dedup-sidecar.metadata" (dict "root" . "labels" .Values.serviceMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "dedup-sidecar.releaseLabels" . | nindent 6 }}
      app.kubernetes.io/component: metrics
  endpoints:
    - port: sidecar-admin
      interval: {{ .Values.serviceMonitor.interval }}
      relabelings: {{- toYaml $job | nindent 8 }}
{{- end }}
{{- if .Values.podMonitor.enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
{{ include "dedup-sidecar.metadata" (dict "root" . "labels" .Values.podMonitor.labels) }}
spec:
  selector:
    matchLabels: {{- include "dedup-sidecar.podLabels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: sidecar-admin
      interval: {{ .Values.podMonitor.interval }}
      relabelings: {{- toYaml $job | nindent 8 }}
{{- end }}
