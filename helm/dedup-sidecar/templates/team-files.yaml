{{- if and (include "dedup-sidecar.hasServers" .) .Values.teams.files }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-team-files") }}
data:
  {{- range $name, $file := .Values.teams.files }}
  {{- if kindIs "map" $file }}{{ $file = include "dedup-sidecar.document" $file }}{{ end }}
  {{- /* YAML reads every escape that `quote` writes. One more keeps Helm from deleting this text. */}}
  "{{ $name }}.yaml": {{ quote $file | replace "<no value>" `\x3cno value>` }}
  {{- end }}
{{- end }}
