{{/*
The server's configuration, apart from tenants. It is built as data and never passed to `tpl`, so users' text stays text.
*/}}
{{- define "dedup-sidecar.config" -}}
{{- $values := .Values -}}
{{- $isSidecar := eq $values.mode "sidecar" -}}
{{- $everywhere := ternary "[::]" "0.0.0.0" (eq $values.listen.ipFamily "IPv6") -}}
{{- $host := ternary "127.0.0.1" $everywhere $isSidecar -}}

{{- /* The kubelet probes the pod's address, so the admin listener is never on loopback alone. */ -}}
{{- $listen := dict "admin" (dict "address" (printf "%s:%d" $everywhere (int $values.listen.admin.port))) -}}
{{- $overlay := get (.Files.Get "files/overlays.yaml" | fromYaml) $values.overlay | default dict -}}
{{- if include "dedup-sidecar.adminSecret" . -}}
  {{- /* An overlay's pod may lack the Secret. Its token is then blank, which lets nobody pause or tap. */ -}}
  {{- $_ := set $listen.admin "token" (empty $overlay | ternary "${SIDECAR_ADMIN_TOKEN}" "${SIDECAR_ADMIN_TOKEN:- }") -}}
{{- end -}}
{{- range $name := include "dedup-sidecar.listeners" . | fromJsonArray -}}
  {{- $given := get $values.listen $name -}}
  {{- $options := omit (deepCopy $given) "enabled" "port" "httpPort" -}}
  {{- $_ := set $options "address" (printf "%s:%d" $host (int $given.port)) -}}
  {{- with $given.httpPort }}{{ $_ := set $options "http_address" (printf "%s:%d" $host (int .)) }}{{ end -}}
  {{- if kindIs "map" $options.to -}}
    {{- /* A next hop in the same pod stops before its sidecar does. */ -}}
    {{- $inPod := and $isSidecar (regexMatch `^(127\.|localhost:|\[::1\]:|unix:)` $options.to.address) -}}
    {{- if and $inPod (not (hasKey $options.to "spool_after")) -}}
      {{- $_ := set $options.to "spool_after" "2s" -}}
    {{- else if not $options.to.spool_after -}}
      {{- $_ := unset $options.to "spool_after" -}}
    {{- end -}}
  {{- end -}}
  {{- $_ := set $listen $name $options -}}
{{- end -}}

{{- /* With no volume, the server's default folder would be on the read-only root. */ -}}
{{- $hasVolume := include "dedup-sidecar.stateVolume" . -}}
{{- $state := dict "dir" false -}}
{{- if $hasVolume -}}
  {{- $state = dict "dir" "/var/lib/sidecar/state" "max_size" $values.persistence.maxSize -}}
{{- end -}}
{{- with $values.valkey.address }}{{ $_ := set $state "shared" . }}{{ end -}}
{{- if $values.valkey.existingSecret }}{{ $_ := set $state "shared" "${SIDECAR_VALKEY}" }}{{ end -}}
{{- with $values.valkey.ca }}{{ $_ := set $state "shared_ca" . }}{{ end -}}

{{- $config := deepCopy $values.config -}}
{{- $_ := set $config "listen" $listen -}}
{{- $config = merge $config $overlay -}}
{{- if $values.paused }}{{ $_ := set $config "paused" true }}{{ end -}}
{{- $_ := set $config "state" false -}}
{{- if or $hasVolume $state.shared }}{{ $_ := set $config "state" $state }}{{ end -}}
{{- if and $values.persistence.acceptLoss (not $hasVolume) }}{{ $_ := set $config "accept_loss" true }}{{ end -}}
{{- if or $values.teams.files $values.teams.existingConfigMaps -}}
  {{- $_ := set $config "tenants_dir" "/etc/sidecar-teams" -}}
{{- end -}}
{{- with include "dedup-sidecar.retainVolume" . -}}
  {{- $folder := ternary "/var/lib/sidecar/retained" "/var/lib/sidecar-retain/retained" (eq . "state") -}}
  {{- $retain := dict "dir" $folder "max_size" $values.retain.maxSize -}}
  {{- with $values.retain.maxAge }}{{ $_ := set $retain "max_age" . }}{{ end -}}
  {{- with $values.retain.url }}{{ $_ := set $retain "url" . }}{{ end -}}
  {{- with and $values.retain.url $values.retain.uploadEvery }}{{ $_ := set $retain "upload_every" . }}{{ end -}}
  {{- $_ := set $config "retain" $retain -}}
{{- end -}}
{{- $_ := set $config "grace" (printf "%ds" (int $values.shutdown.graceSeconds)) -}}
{{- /* Each pod has its budgets in its environment, so an old pod never reloads one that its limit cannot hold. */ -}}
{{- range $option := list "max_size" "max_in_flight" -}}
  {{- $bytes := include "dedup-sidecar.bytes" (get $values.config $option) -}}
  {{- $_ := set $config $option (printf "${SIDECAR_%s:-%s}" (upper $option) $bytes) -}}
{{- end -}}
{{- toYaml $config -}}
{{- end -}}

{{/* The `data` of the ConfigMap. */}}
{{- define "dedup-sidecar.files" -}}
{{- $server := printf "%s\n" (include "dedup-sidecar.config" .) -}}
{{- $tenants := include "dedup-sidecar.document" (dict "tenants" .Values.tenants) -}}
{{- dict "chart-server.yaml" $server "chart-tenants.yaml" $tenants | toYaml -}}
{{- end -}}

{{/* A map as the text of a file. Helm deletes `<no value>` from YAML, and leaves `<<` unquoted. Its JSON escapes both. */}}
{{- define "dedup-sidecar.document" -}}
{{- $text := toYaml . -}}
{{- regexMatch `<no value>|<<` $text | ternary (toPrettyJson .) $text | printf "%s\n" -}}
{{- end -}}

{{/*
The `rules` of every tenant and team in the values, as a JSON list, for the checks and the notes. A team's
text may have any mistake in it. What cannot be read is left out here, and the server reports it for that team alone.
*/}}
{{- define "dedup-sidecar.ruleOwners" -}}
{{- $owners := list -}}
{{- range $kind, $files := dict "tenant" .Values.tenants "team" .Values.teams.files -}}
  {{- range $name, $file := $files -}}
    {{- if kindIs "string" $file }}{{ $file = fromYaml $file }}{{ end -}}
    {{- $rules := list -}}
    {{- if kindIs "slice" $file.rules -}}
      {{- range $file.rules }}{{ $rules = kindIs "map" . | ternary . dict | append $rules }}{{ end -}}
    {{- end -}}
    {{- $owners = append $owners (dict "kind" $kind "name" $name "rules" $rules) -}}
  {{- end -}}
{{- end -}}
{{- toJson $owners -}}
{{- end -}}

{{/* A digest of the options that a running server cannot change. Pods are replaced when it changes, and only then. */}}
{{- define "dedup-sidecar.fixedOptions" -}}
{{- $config := include "dedup-sidecar.config" . | fromYaml -}}
{{- $fixed := list (omit ($config.state | default dict) "max_size") (pick $config.limits "chunk_size" "connections") -}}
{{- range $name, $options := $config.listen -}}
  {{- $to := $options.to -}}
  {{- if kindIs "map" $to }}{{ $to = pick $to "type" "entries" "max_connections" }}{{ end -}}
  {{- $tls := $options.tls | default dict -}}
  {{- $fixed = append $fixed (list $name (pick $options "address" "http_address") (empty $tls) (empty $tls.ca) $to) -}}
{{- end -}}
{{- with $config.retain }}{{ $fixed = append $fixed (pick . "dir" "url") }}{{ end -}}
{{- toJson $fixed | sha256sum | trunc 16 -}}
{{- end -}}

{{/* The bytes in a size, as the server or Kubernetes spells it. The schema has checked its form. */}}
{{- define "dedup-sidecar.bytes" -}}
{{- if kindIs "string" . -}}
  {{- $unit := regexFind "[kmgtp]i?" (lower .) -}}
  {{- $scales := dict "" 1 "k" 1e3 "m" 1e6 "g" 1e9 "t" 1e12 "p" 1e15 "ki" 1024 "mi" 1048576 "gi" 1073741824 "ti" 1099511627776 "pi" 1125899906842624 -}}
  {{- mulf (regexFind "^[0-9.]+" .) (get $scales $unit) | int64 -}}
{{- else -}}
  {{- int64 . -}}
{{- end -}}
{{- end -}}
