{{- if include "dedup-sidecar.kind" . }}
apiVersion: v1
kind: Service
{{ include "dedup-sidecar.metadata" (dict "root" . "annotations" .Values.service.annotations) }}
spec:
  type: {{ .Values.service.type }}
  {{- if eq .Values.mode "node" }}
  internalTrafficPolicy: Local
  {{- else }}
  sessionAffinity: {{ .Values.service.sessionAffinity }}
  {{- end }}
  selector: {{- include "dedup-sidecar.selectorLabels" . | nindent 4 }}
  ports:
    {{- range $name, $port := include "dedup-sidecar.ports" . | fromYaml }}
    - {name: {{ $name }}, port: {{ int $port }}, targetPort: {{ $name }}}
    {{- end }}
---
{{- /* Apart, so that a load balancer for records does not publish the metrics. */}}
apiVersion: v1
kind: Service
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-metrics" "labels" (dict "app.kubernetes.io/component" "metrics")) }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "dedup-sidecar.selectorLabels" . | nindent 4 }}
  ports:
    - {name: sidecar-admin, port: {{ int .Values.listen.admin.port }}, targetPort: sidecar-admin}
{{- end }}
{{- if include "dedup-sidecar.hasServers" . }}
---
{{- /* One DNS name with an address for each server, ready or not, so that a command can say which did not answer. */}}
apiVersion: v1
kind: Service
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-servers") }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  {{- $areSidecars := or .Values.overlay (eq .Values.mode "sidecar") | empty | not }}
  selector: {{- include (ternary "dedup-sidecar.podLabels" "dedup-sidecar.selectorLabels" $areSidecars) . | nindent 4 }}
  ports:
    - {name: sidecar-admin, port: {{ int .Values.listen.admin.port }}}
{{- end }}
