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
{{- $loopback := ternary "[::1]" "127.0.0.1" (eq $values.listen.ipFamily "IPv6") -}}
{{- $envFrom := $values.envFrom | default list -}}
{{- if and (include "dedup-sidecar.bucket" .) $values.retain.existingSecret -}}
  {{- $envFrom = append $envFrom (dict "secretRef" (dict "name" $values.retain.existingSecret)) -}}
{{- end -}}
- name: dedup-sidecar
  image: {{ include "dedup-sidecar.image" . | quote }}
  imagePullPolicy: {{ $values.image.pullPolicy }}
  {{- if $isSidecar }}
  restartPolicy: Always
  {{- end }}
  command: [sidecar, serve]
  env:
    - {name: SIDECAR_CONFIG, value: /etc/sidecar}
    - {name: SIDECAR_ADMIN, value: "{{ $loopback }}:{{ int $values.listen.admin.port }}"}
    - {name: SIDECAR_MAX_SIZE, value: "{{ include "dedup-sidecar.bytes" $values.config.max_size }}"}
    - {name: SIDECAR_MAX_IN_FLIGHT, value: "{{ include "dedup-sidecar.bytes" $values.config.max_in_flight }}"}
    - {name: FIXED_OPTIONS_DIGEST, value: "{{ include "dedup-sidecar.fixedOptions" . }}"}
    {{- with include "dedup-sidecar.adminSecret" . }}
    {{- $key := and $values.adminToken.existingSecret $values.adminToken.secretKey | default "token" }}
    - name: SIDECAR_ADMIN_TOKEN
      valueFrom:
        secretKeyRef: {name: {{ quote . }}, key: {{ quote $key }}}
    {{- end }}
    {{- with $values.valkey.existingSecret }}
    - name: SIDECAR_VALKEY
      valueFrom:
        secretKeyRef: {name: {{ quote . }}, key: {{ quote $values.valkey.secretKey }}}
    {{- end }}
    {{- with $values.env }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
  {{- with $envFrom }}
  envFrom: {{- toYaml . | nindent 4 }}
  {{- end }}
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
    failureThreshold: 120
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
  resources: {{- toYaml $values.resources | nindent 4 }}
  securityContext: {{- toYaml $values.securityContext | nindent 4 }}
  terminationMessagePolicy: FallbackToLogsOnError
  volumeMounts:
    - {name: sidecar-config, mountPath: /etc/sidecar, readOnly: true}
    - {name: sidecar-teams, mountPath: /etc/sidecar-teams, readOnly: true}
    - {name: sidecar-tmp, mountPath: /tmp}
    {{- with include "dedup-sidecar.stateVolume" . }}
    - {name: {{ quote . }}, mountPath: /var/lib/sidecar}
    {{- end }}
    {{- if has (include "dedup-sidecar.retainVolume" .) (list "claim" "emptyDir") }}
    - {name: sidecar-retain, mountPath: /var/lib/sidecar-retain}
    {{- end }}
    {{- range $index, $name := $values.secretMounts }}
    - {name: sidecar-secret-{{ $index }}, mountPath: {{ print "/etc/sidecar-secrets/" $name | quote }}, readOnly: true}
    {{- end }}
    {{- with $values.extraVolumeMounts }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end -}}

{{- define "dedup-sidecar.volumes" -}}
- name: sidecar-config
  projected:
    sources:
      - configMap: {name: {{ include "dedup-sidecar.fullname" . | quote }}}
      {{- with .Values.existingConfigMap }}
      - configMap: {name: {{ quote . }}}
      {{- end }}
{{- /* Every pod has this, so that the first team's file needs no restart. Of two files with one name, the later wins. */}}
- name: sidecar-teams
  projected:
    sources:
      {{- range .Values.teams.existingConfigMaps }}
      {{- if kindIs "string" . }}
      - configMap: {name: {{ quote . }}, optional: true}
      {{- else }}
      - configMap:
          name: {{ quote .name }}
          optional: true
          items:
            {{- range .tenants }}
            - {key: "{{ . }}.yaml", path: "{{ . }}.yaml"}
            {{- end }}
      {{- end }}
      {{- end }}
      - configMap: {name: "{{ include "dedup-sidecar.fullname" . }}-team-files", optional: true}
- name: sidecar-tmp
  emptyDir: {}
{{- $retainVolume := include "dedup-sidecar.retainVolume" . }}
{{- if eq $retainVolume "claim" }}
- name: sidecar-retain
  persistentVolumeClaim: {claimName: {{ quote .Values.retain.existingClaim }}}
{{- else if eq $retainVolume "emptyDir" }}
{{- /* It has no sizeLimit, because the kubelet enforces one by evicting the pod, which deletes the folder. */}}
- name: sidecar-retain
  emptyDir: {}
{{- end }}
{{- range $index, $name := .Values.secretMounts }}
- name: sidecar-secret-{{ $index }}
  secret: {secretName: {{ quote $name }}}
{{- end }}
{{- with .Values.extraVolumes }}
{{ toYaml . }}
{{- end }}
{{- end -}}

{{/* The label that the PodMonitor selects. */}}
{{- define "dedup-sidecar.podLabels" -}}
dedup-sidecar/monitor: {{ .Release.Name | quote }}
{{- end -}}

{{/* The grace period that the server needs. A parent adds what its own containers need. */}}
{{- define "dedup-sidecar.graceSeconds" -}}
{{- add .Values.shutdown.drainSeconds .Values.shutdown.graceSeconds 5 -}}
{{- end -}}
