{{/* What the schema cannot say. Each check renders nothing, or fails with the way out. */}}
{{- define "dedup-sidecar.check" -}}
{{- include (empty .Values.overlay | ternary "dedup-sidecar.checkListeners" "dedup-sidecar.checkOverlay") . -}}
{{- include "dedup-sidecar.checkUpdateStrategy" . -}}
{{- include "dedup-sidecar.checkMemory" . -}}
{{- include "dedup-sidecar.checkTeams" . -}}
{{- include "dedup-sidecar.checkState" . -}}
{{- include "dedup-sidecar.checkRetain" . -}}
{{- include "dedup-sidecar.checkSecrets" . -}}
{{- end -}}

{{- define "dedup-sidecar.checkOverlay" -}}
{{- if ne .Values.mode "none" -}}
  {{- fail "an overlay's servers run in the shipper's pods; set mode: none" -}}
{{- end -}}
{{- with include "dedup-sidecar.listeners" . | fromJsonArray -}}
  {{- fail (printf "an overlay has a listener of its own; remove listen.%s" (first .)) -}}
{{- end -}}
{{- if or (not .Values.persistence.enabled) .Values.retain.existingClaim -}}
  {{- fail "an overlay keeps its state and its retained records on the host; remove persistence.enabled and retain.existingClaim" -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.checkUpdateStrategy" -}}
{{- with .Values.updateStrategy -}}
  {{- if ne $.Values.mode "node" -}}
    {{- fail "updateStrategy is for mode node; an overlay has its own" -}}
  {{- end -}}
  {{- if and $.Values.persistence.enabled (regexMatch "[1-9]" (dig "rollingUpdate" "maxSurge" 0 . | toString)) -}}
    {{- fail "with maxSurge, a new pod would wait for ever for the old pod's state folder; use maxUnavailable" -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.checkListeners" -}}
{{- $ports := include "dedup-sidecar.ports" . | fromYaml -}}
{{- if not $ports -}}
  {{- fail "no listener takes records; enable listen.grpc, listen.forward, listen.vector or listen.otlp" -}}
{{- end -}}
{{- $taken := dict (toString (int .Values.listen.admin.port)) "admin" -}}
{{- range $name, $port := $ports -}}
  {{- with get $taken (toString (int $port)) -}}
    {{- fail (printf "the listeners %s and %s both have port %d" . $name (int $port)) -}}
  {{- end -}}
  {{- $_ := set $taken (toString (int $port)) $name -}}
{{- end -}}
{{- range $name, $listener := omit .Values.listen "admin" "ipFamily" "grpc" -}}
  {{- if and $listener.enabled (not $listener.to) -}}
    {{- fail (printf "listen.%s has no next hop; set listen.%s.to.address, or listen.%s.to=stdout" $name $name $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The MiB that the server may need: the idle process, the rules with the allocator's overhead, the chunks in
flight, and the copies of the largest chunk while it is decoded, stored and sent. */}}
{{- define "dedup-sidecar.neededMiB" -}}
{{- $state := include "dedup-sidecar.bytes" .Values.config.max_size -}}
{{- $inFlight := include "dedup-sidecar.bytes" .Values.config.max_in_flight -}}
{{- $chunk := include "dedup-sidecar.bytes" .Values.config.limits.chunk_size -}}
{{- $s3Client := empty (include "dedup-sidecar.bucket" .) | ternary 0 40 -}}
{{- divf (addf (mulf 1.25 $state) $inFlight (mulf 4 $chunk)) 1048576 | ceil | add 80 $s3Client -}}
{{- end -}}

{{- define "dedup-sidecar.checkMemory" -}}
{{- $config := .Values.config -}}
{{- $needed := include "dedup-sidecar.neededMiB" . | int64 -}}
{{- $limit := dig "limits" "memory" 0 .Values.resources | include "dedup-sidecar.bytes" | int64 -}}
{{- if lt $limit (mul $needed 1048576) -}}
  {{- $forBucket := empty (include "dedup-sidecar.bucket" .) | ternary "" " + 40Mi for retain.url" -}}
  {{- fail (printf "resources.limits.memory is %dMi, but the budgets need %dMi: 80Mi + 1.25 x config.max_size + config.max_in_flight + 4 x config.limits.chunk_size%s. Raise the limit or lower a budget" (div $limit 1048576) $needed $forBucket) -}}
{{- end -}}
{{- if gt (dig "requests" "memory" 0 .Values.resources | include "dedup-sidecar.bytes" | int64) $limit -}}
  {{- fail "resources.requests.memory is more than resources.limits.memory; lower it too" -}}
{{- end -}}
{{- $chunk := include "dedup-sidecar.bytes" $config.limits.chunk_size | int64 -}}
{{- if or (lt $chunk 1024) (gt $chunk 536870912) -}}
  {{- fail "config.limits.chunk_size must be between 1KiB and 512MiB; a bare number is bytes" -}}
{{- end -}}
{{- range $option := list "max_size" "max_in_flight" -}}
  {{- if lt (get $config $option | include "dedup-sidecar.bytes" | int64) 65536 -}}
    {{- fail (printf "config.%s must be at least 64KiB; a bare number is bytes" $option) -}}
  {{- end -}}
{{- end -}}
{{- $whole := include "dedup-sidecar.bytes" $config.max_size | int64 -}}
{{- range $name, $tenant := .Values.tenants -}}
  {{- if gt (include "dedup-sidecar.bytes" ($tenant.max_size | default 0) | int64) $whole -}}
    {{- fail (printf "tenant %q has a max_size above config.max_size, which bounds all tenants together; raise that" $name) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.checkTeams" -}}
{{- $sources := dict -}}
{{- range $name, $_ := .Values.teams.files }}{{ $_ := set $sources $name "teams.files" }}{{ end -}}
{{- range $map := .Values.teams.existingConfigMaps -}}
  {{- if kindIs "map" $map -}}
    {{- range $name := $map.tenants -}}
      {{- with get $sources $name -}}
        {{- fail (printf "team %q has a file in both %s and the ConfigMap %s; keep one" $name . $map.name) -}}
      {{- end -}}
      {{- $_ := set $sources $name (print "the ConfigMap " $map.name) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $name, $source := $sources -}}
  {{- if regexMatch `(?i)\.(ya?ml|json)$` $name -}}
    {{- fail (printf "%q in %s must be a tenant's name; leave out %s" $name $source (ext $name)) -}}
  {{- end -}}
{{- end -}}
{{- if hasKey $sources "default" -}}
  {{- fail "no team can have the name \"default\"; put the rules for every other team in tenants.default" -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.checkState" -}}
{{- $values := .Values -}}
{{- $persistence := $values.persistence -}}
{{- $hasVolume := include "dedup-sidecar.stateVolume" . -}}
{{- $setVolume := ternary "set persistence.volumeName to a volume that outlives the pod" "set persistence.enabled" $persistence.enabled -}}
{{- $mayLose := or $hasVolume $persistence.acceptLoss -}}
{{- range $values.extraVolumes -}}
  {{- if and (eq .name $hasVolume) (or (hasKey . "emptyDir") (hasKey . "ephemeral")) (not $persistence.acceptLoss) -}}
    {{- fail (printf "the volume %s is deleted with the pod, and the records on it would be lost; %s, or persistence.acceptLoss" .name $setVolume) -}}
  {{- end -}}
{{- end -}}
{{- if and $values.valkey.address $values.valkey.existingSecret -}}
  {{- fail "give valkey.address or valkey.existingSecret, not both" -}}
{{- end -}}
{{- range $owner := include "dedup-sidecar.ruleOwners" . | fromJsonArray -}}
  {{- range $index, $rule := $owner.rules -}}
    {{- $place := printf "%s %q, rule %d (%v)" $owner.kind $owner.name (add1 $index) $rule.type -}}
    {{- if and (or (has $rule.type (list "aggregate" "join")) $rule.interval) (not $rule.dry_run) (not $mayLose) -}}
      {{- fail (printf "%s holds records, and with no volume a crash would lose them; %s, or persistence.acceptLoss" $place $setVolume) -}}
    {{- end -}}
    {{- if and (eq $owner.kind "tenant") $rule.shared (not (or $values.valkey.address $values.valkey.existingSecret)) -}}
      {{- fail (printf "%s shares its keys; set valkey.address or valkey.existingSecret" $place) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range $option, $given := dict "existingConfigMap" $values.existingConfigMap "teams.existingConfigMaps" $values.teams.existingConfigMaps -}}
  {{- if and $given (not $mayLose) -}}
    {{- fail (printf "the rules in %s may come to hold records, and with no volume a crash would lose them; %s, or persistence.acceptLoss" $option $setVolume) -}}
  {{- end -}}
{{- end -}}
{{- range $name, $options := (include "dedup-sidecar.config" . | fromYaml).listen -}}
  {{- if and (kindIs "map" $options.to) $options.to.spool_after (not $hasVolume) -}}
    {{- fail (printf "listen.%s spools its output (the default when the next hop is in the same pod), which needs a volume; %s, or listen.%s.to.spool_after=false if that hop is not also the sender" $name $setVolume $name) -}}
  {{- end -}}
{{- end -}}
{{- if eq (include "dedup-sidecar.kind" .) "StatefulSet" -}}
  {{- if lt (include "dedup-sidecar.bytes" $persistence.size | int64) (include "dedup-sidecar.bytes" $persistence.maxSize | mul 2) -}}
    {{- fail "persistence.size must be at least twice persistence.maxSize, to leave room for the database's journal and free pages" -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{- define "dedup-sidecar.checkRetain" -}}
{{- $volume := include "dedup-sidecar.retainVolume" . -}}
{{- $retain := .Values.retain -}}
{{- if $volume -}}
  {{- $size := include "dedup-sidecar.bytes" $retain.maxSize | int64 -}}
  {{- if lt $size 65536 -}}
    {{- fail "retain.maxSize must be at least 64KiB; a bare number is bytes" -}}
  {{- end -}}
  {{- if and $retain.existingSecret (not $retain.url) -}}
    {{- fail "retain.existingSecret is for a bucket; set retain.url too" -}}
  {{- end -}}
  {{- range .Values.env -}}
    {{- if and $retain.url .value (has .name (list "AWS_SECRET_ACCESS_KEY" "AWS_SESSION_TOKEN")) -}}
      {{- fail (printf "env would write %s into the pod's manifest; put it in a Secret, and set retain.existingSecret" .name) -}}
    {{- end -}}
  {{- end -}}

  {{- if eq $volume "emptyDir" -}}
    {{- $setVolume := ternary "persistence.volumeName" "persistence.enabled" .Values.persistence.enabled -}}
    {{- if not $retain.url -}}
      {{- fail (printf "retained records would be deleted with the pod, which has no volume that outlives it; set retain.existingClaim or %s" $setVolume) -}}
    {{- end -}}
    {{- if not .Values.persistence.acceptLoss -}}
      {{- fail (printf "retained records would wait for the bucket in an emptyDir, and be lost with the pod or its node; set retain.existingClaim or %s, or persistence.acceptLoss" $setVolume) -}}
    {{- end -}}
    {{- $limit := dig "limits" "ephemeral-storage" 0 .Values.resources | include "dedup-sidecar.bytes" | int64 -}}
    {{- if and $limit (le $limit $size) -}}
      {{- fail "resources.limits.ephemeral-storage must be more than retain.maxSize, or the kubelet would evict a pod whose records wait for the bucket" -}}
    {{- end -}}
  {{- else if eq $volume "claim" -}}
    {{- $has := include "dedup-sidecar.claimBytes" (dict "root" . "name" $retain.existingClaim) | int64 -}}
    {{- if and $has (lt $has $size) -}}
      {{- fail (printf "the claim %s has %dMi, which is less than retain.maxSize; expand the claim, or lower retain.maxSize" $retain.existingClaim (div $has 1048576)) -}}
    {{- end -}}
  {{- else if eq (include "dedup-sidecar.kind" .) "StatefulSet" -}}
    {{- include "dedup-sidecar.checkRoomToRetain" . -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/*
A gateway's claims hold both folders, and retained records must not take the state folder's space. Kubernetes refuses
a new size in a StatefulSet only after Helm has changed the ConfigMap, and never resizes the claims that it has made.
So this also asks the cluster, which answers nothing under `helm template`.
*/}}
{{- define "dedup-sidecar.checkRoomToRetain" -}}
{{- $name := include "dedup-sidecar.fullname" . -}}
{{- $persistence := .Values.persistence -}}
{{- $size := include "dedup-sidecar.bytes" $persistence.size | int64 -}}
{{- $needed := include "dedup-sidecar.bytes" $persistence.maxSize | mul 2 | add (include "dedup-sidecar.bytes" .Values.retain.maxSize) -}}
{{- $why := printf "the two folders need %dMi: 2 x persistence.maxSize + retain.maxSize" (divf $needed 1048576 | ceil | int64) -}}
{{- $guide := "see 'Add retain to a running gateway' in docs/guides/kubernetes.md" -}}
{{- if lt $size $needed -}}
  {{- fail (printf "persistence.size is %dMi, but %s. Raise it, lower a maxSize, or set retain.existingClaim. If the gateway is installed already, %s" (div $size 1048576) $why $guide) -}}
{{- end -}}
{{- range ((lookup "apps/v1" "StatefulSet" .Release.Namespace $name).spec).volumeClaimTemplates -}}
  {{- if ne (include "dedup-sidecar.storedBytes" .spec.resources.requests.storage | int64) $size -}}
    {{- fail (printf "persistence.size cannot change from %s while the StatefulSet exists; %s" .spec.resources.requests.storage $guide) -}}
  {{- end -}}
{{- end -}}
{{- $replicas := .Values.autoscaling.enabled | empty | ternary .Values.replicaCount .Values.autoscaling.maxReplicas -}}
{{- range until (int $replicas) -}}
  {{- $claim := printf "state-%s-%d" $name . -}}
  {{- $has := include "dedup-sidecar.claimBytes" (dict "root" $ "name" $claim) | int64 -}}
  {{- if and $has (lt $has $needed) -}}
    {{- fail (printf "the claim %s has %dMi, but %s. To expand it, %s" $claim (div $has 1048576) $why $guide) -}}
  {{- end -}}
{{- end -}}
{{- end -}}

{{/* The bytes that a claim has, or has asked for if that is more; 0 if it is not found. Takes `root` and `name`. */}}
{{- define "dedup-sidecar.claimBytes" -}}
{{- $claim := lookup "v1" "PersistentVolumeClaim" .root.Release.Namespace .name -}}
{{- $asked := dig "spec" "resources" "requests" "storage" "0" $claim | include "dedup-sidecar.storedBytes" -}}
{{- dig "status" "capacity" "storage" "0" $claim | include "dedup-sidecar.storedBytes" | max $asked -}}
{{- end -}}

{{/* The bytes in a size from the cluster, which stores one such as 3.3Gi in thousandths of a byte, with an `m`. */}}
{{- define "dedup-sidecar.storedBytes" -}}
{{- if hasSuffix "m" . }}{{ div (trimSuffix "m" .) 1000 }}{{ else }}{{ include "dedup-sidecar.bytes" . }}{{ end -}}
{{- end -}}

{{/* The configuration is a ConfigMap, so a secret may stand in it only as a variable that a Secret fills. */}}
{{- define "dedup-sidecar.checkSecrets" -}}
{{- $secrets := dict -}}
{{- range $name, $tenant := .Values.tenants -}}
  {{- $_ := set $secrets (printf "the token of tenant %q" $name) $tenant.token -}}
  {{- $_ := set $secrets (printf "the read_token of tenant %q" $name) $tenant.read_token -}}
{{- end -}}
{{- range $name, $options := (include "dedup-sidecar.config" . | fromYaml).listen -}}
  {{- $_ := set $secrets (printf "listen.%s.shared_key" $name) $options.shared_key -}}
  {{- range $user, $password := $options.users -}}
    {{- $_ := set $secrets (printf "listen.%s.users.%s" $name $user) $password -}}
  {{- end -}}
  {{- if kindIs "map" $options.to -}}
    {{- range $option, $value := pick $options.to "shared_key" "password" -}}
      {{- $_ := set $secrets (printf "listen.%s.to.%s" $name $option) $value -}}
    {{- end -}}
    {{- range $header, $value := $options.to.headers -}}
      {{- if regexMatch "auth|token|key|secret|password|cookie" (lower $header) -}}
        {{- $_ := set $secrets (printf "listen.%s.to.headers.%s" $name $header) $value -}}
      {{- end -}}
    {{- end -}}
  {{- end -}}
{{- end -}}

{{- $hasWholeSecret := false -}}
{{- range .Values.envFrom }}{{ if .secretRef }}{{ $hasWholeSecret = true }}{{ end }}{{ end -}}
{{- range $place, $value := $secrets -}}
  {{- if $value -}}
    {{- if not (regexMatch `^([A-Za-z]+ )?\$\{[A-Za-z_]\w*\}$` (toString $value)) -}}
      {{- fail (printf "%s would be written into a ConfigMap; make it ${NAME}, and give NAME in env with a secretKeyRef" $place) -}}
    {{- end -}}
    {{- $variable := regexFind `\{\w+` $value | trimPrefix "{" -}}
    {{- $isSecret := $hasWholeSecret -}}
    {{- range $.Values.env -}}
      {{- if eq .name $variable }}{{ $isSecret = not (empty (dig "valueFrom" "secretKeyRef" "" .)) }}{{ end -}}
    {{- end -}}
    {{- if not $isSecret -}}
      {{- fail (printf "%s needs %s from a Secret; give it in env with a secretKeyRef, or in envFrom" $place $variable) -}}
    {{- end -}}
  {{- end -}}
{{- end -}}
{{- range .Values.env -}}
  {{- if eq .name "SIDECAR_ADMIN_TOKEN" -}}
    {{- fail "the chart sets SIDECAR_ADMIN_TOKEN itself; remove it from env, and set adminToken.existingSecret" -}}
  {{- end -}}
{{- end -}}
{{- if regexMatch `@|[?&]password=` .Values.valkey.address -}}
  {{- fail "valkey.address has a password in it; put the whole address in a Secret, and set valkey.existingSecret" -}}
{{- end -}}
{{- end -}}
