{{- $scaling := .Values.autoscaling }}
{{- if $scaling.enabled }}
{{- if ne .Values.mode "gateway" }}{{ fail "autoscaling is for mode gateway" }}{{ end }}
{{- if gt (int $scaling.minReplicas) (int $scaling.maxReplicas) }}
{{- fail "autoscaling.minReplicas is more than autoscaling.maxReplicas" }}
{{- end }}
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
spec:
  scaleTargetRef:
    apiVersion: apps/v1
    kind: {{ include "dedup-sidecar.kind" . }}
    name: {{ include "dedup-sidecar.fullname" . | quote }}
  minReplicas: {{ int $scaling.minReplicas }}
  maxReplicas: {{ int $scaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: AverageValue, averageValue: {{ quote $scaling.targetCPU }}}
  {{- with $scaling.behavior }}
  behavior: {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
