{{- $name := include "dedup-sidecar.adminSecret" . }}
{{- if and (include "dedup-sidecar.hasServers" .) $name (not .Values.adminToken.existingSecret) }}
{{- $installed := lookup "v1" "Secret" .Release.Namespace $name }}
apiVersion: v1
kind: Secret
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-admin-token") }}
data:
  token: {{ ($installed.data).token | default (randAlphaNum 40 | b64enc) | quote }}
{{- end }}
