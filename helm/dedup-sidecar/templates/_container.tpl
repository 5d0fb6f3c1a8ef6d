{{/*
The server's container, and the volumes that it mounts. The chart's own pods use them, and so does a parent chart:

  {{- $sidecar := index .Subcharts "dedup-sidecar" }}
  initContainers: {{- include "dedup-sidecar.container" $sidecar | nindent 8 }}
  volumes: {{- include "dedup-sidecar.volumes" $sidecar | nindent 8 }}

Each renders items of a list, so the parent's own can follow.
*/}}
{{- define "dedup-sidecar.container" -}}
{{- $values := .Values -}}
{{- $isSidecar := eq $values.mode "sidecar" -}}
- name: dedup-sidecar
  image: {{ include "dedup-sidecar.image" . | quote }}
  imagePullPolicy: {{ $values.image.pullPolicy }}
  {{- if $isSidecar }}
  restartPolicy: Always
  {{- end }}
  command: [sidecar, serve]
  {{- include "dedup-sidecar.variables" . | nindent 2 }}
  ports:
    - {name: sidecar-admin, containerPort: {{ int $values.listen.admin.port }}}
    {{- if not $isSidecar }}
    {{- range $name, $port := include "dedup-sidecar.ports" . | fromYaml }}
    - {name: {{ $name }}, containerPort: {{ int $port }}}
    {{- end }}
    {{- end }}
  startupProbe:
    httpGet: {path: /healthz, port: sidecar-admin}
    periodSeconds: 1
    timeoutSeconds: 5
    failureThreshold: 300
  livenessProbe:
    httpGet: {path: /healthz, port: sidecar-admin}
    timeoutSeconds: 5
    failureThreshold: 6
  {{- /* A sidecar's readiness would be the application's too, and logging must not take that out of service. */}}
  {{- if not $isSidecar }}
  readinessProbe:
    httpGet: {path: /readyz, port: sidecar-admin}
    periodSeconds: 5
    timeoutSeconds: 5
  {{- end }}
  lifecycle:
    preStop:
      exec:
        command: [sidecar, drain, --wait, {{ int $values.shutdown.drainSeconds }}s]
  resources: {{- include "dedup-sidecar.resources" . | nindent 4 }}
  securityContext: {{- toYaml $values.securityContext | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts: {{- include "dedup-sidecar.fileMounts" . | nindent 4 }}
    {{- with include "dedup-sidecar.stateVolume" . }}
    - {name: {{ quote . }}, mountPath: /var/lib/sidecar}
    {{- end }}
    {{- if has (include "dedup-sidecar.retainVolume" .) (list "claim" "emptyDir") }}
    - {name: sidecar-retain, mountPath: /var/lib/sidecar-retain}
    {{- end }}
    {{- $files := include "dedup-sidecar.extraFiles" . | fromJson }}
    {{- range $values.extraVolumeMounts }}
    {{- if not (hasKey $files .name) }}
    - {{ toJson . }}
    {{- end }}
    {{- end }}
{{- end -}}

{{- define "dedup-sidecar.volumes" -}}
{{ include "dedup-sidecar.configVolumes" . }}
{{ include "dedup-sidecar.otherFileVolumes" . }}
{{- $retainVolume := include "dedup-sidecar.retainVolume" . }}
{{- if eq $retainVolume "claim" }}
- name: sidecar-retain
  persistentVolumeClaim: {claimName: {{ quote .Values.retain.existingClaim }}}
{{- else if eq $retainVolume "emptyDir" }}
{{- /* It has no sizeLimit, because the kubelet enforces one by evicting the pod, which deletes the folder. */}}
- name: sidecar-retain
  emptyDir: {}
{{- end }}
{{- $files := include "dedup-sidecar.extraFiles" . | fromJson }}
{{- range .Values.extraVolumes }}
{{- if not (hasKey $files .name) }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{/* A gateway's replica serves many nodes. The other requests are from one node's load in tests/deploy/test_fleet.py. */}}
{{- define "dedup-sidecar.resources" -}}
{{- $requests := ternary (dict "cpu" "250m" "memory" "320Mi") (dict "cpu" "75m" "memory" "128Mi") (eq .Values.mode "gateway") -}}
{{- $limit := dig "limits" "memory" 0 .Values.resources -}}
{{- if lt (include "dedup-sidecar.bytes" $limit | int64) (include "dedup-sidecar.bytes" $requests.memory | int64) -}}
  {{- $_ := set $requests "memory" $limit -}}
{{- end -}}
{{- mergeOverwrite (dict "requests" $requests) (deepCopy .Values.resources) | toYaml -}}
{{- end -}}

{{/* The label that the PodMonitor and the Service of all servers select. */}}
{{- define "dedup-sidecar.podLabels" -}}
dedup-sidecar/monitor: {{ .Release.Name | quote }}
{{- end -}}

{{/* The grace period that the server needs. A parent adds what its own containers need. */}}
{{- define "dedup-sidecar.graceSeconds" -}}
{{- add .Values.shutdown.drainSeconds .Values.shutdown.graceSeconds 5 -}}
{{- end -}}
