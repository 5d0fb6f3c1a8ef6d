{{/* What a pod needs to read the configuration: the server's, the web page's and the check's. None of it is a disk. */}}
{{- define "dedup-sidecar.variables" -}}
{{- $values := .Values -}}
{{- $loopback := ternary "[::1]" "127.0.0.1" (eq $values.listen.ipFamily "IPv6") -}}
{{- $envFrom := $values.envFrom | default list -}}
{{- if and (include "dedup-sidecar.bucket" .) $values.retain.existingSecret -}}
  {{- $envFrom = append $envFrom (dict "secretRef" (dict "name" $values.retain.existingSecret)) -}}
{{- end -}}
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
      secretKeyRef: {name: {{ quote . }}, key: {{ quote $key }}{{ if $values.overlay }}, optional: true{{ end }}}
  {{- end }}
  {{- with $values.valkey.existingSecret }}
  - name: SIDECAR_VALKEY
    valueFrom:
      secretKeyRef: {name: {{ quote . }}, key: {{ quote $values.valkey.secretKey }}}
  {{- end }}
  {{- with $values.env }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- with $envFrom }}
envFrom: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "dedup-sidecar.fileMounts" -}}
- {name: sidecar-config, mountPath: /etc/sidecar, readOnly: true}
- {name: sidecar-teams, mountPath: /etc/sidecar-teams, readOnly: true}
- {name: sidecar-tmp, mountPath: /tmp}
{{- range $index, $name := .Values.secretMounts }}
- {name: sidecar-secret-{{ $index }}, mountPath: {{ print "/etc/sidecar-secrets/" $name | quote }}, readOnly: true}
{{- end }}
{{- $files := include "dedup-sidecar.extraFiles" . | fromJson }}
{{- range .Values.extraVolumeMounts }}
{{- if hasKey $files .name }}
- {{ toJson . }}
{{- end }}
{{- end }}
{{- end -}}

{{- define "dedup-sidecar.configVolumes" -}}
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
{{- end -}}

{{- define "dedup-sidecar.otherFileVolumes" -}}
- name: sidecar-tmp
  emptyDir: {}
{{- range $index, $name := .Values.secretMounts }}
- name: sidecar-secret-{{ $index }}
  secret: {secretName: {{ quote $name }}}
{{- end }}
{{- range include "dedup-sidecar.extraFiles" . | fromJson }}
- {{ toJson . }}
{{- end }}
{{- end -}}

{{/* The items of extraVolumes that hold files, such as a certificate authority, as a JSON map from their names. */}}
{{- define "dedup-sidecar.extraFiles" -}}
{{- $files := dict -}}
{{- range .Values.extraVolumes -}}
  {{- if or .configMap .secret .projected }}{{ $_ := set $files .name . }}{{ end -}}
{{- end -}}
{{- toJson $files -}}
{{- end -}}

{{/* For the pods that are not servers. */}}
{{- define "dedup-sidecar.podOptions" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext: {{- toYaml .Values.podSecurityContext | nindent 2 }}
{{- range $key, $value := pick .Values "serviceAccountName" "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with $value }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- end -}}
