{{- $archive := .Values.archive }}
{{- if $archive.enabled }}
{{- $needed := mul 250 $archive.jobs | add 80 }}
{{- $limit := div (dig "limits" "memory" 0 $archive.resources | include "dedup-sidecar.bytes") 1048576 }}
{{- if lt $limit $needed }}
{{- fail (printf "archive.resources.limits.memory is %dMi, but archive.jobs needs %dMi: 80Mi + 250Mi a job" $limit $needed) }}
{{- end }}
apiVersion: batch/v1
kind: CronJob
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-archive") }}
spec:
  schedule: {{ quote $archive.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      completionMode: Indexed
      completions: {{ int $archive.shards }}
      parallelism: {{ int $archive.shards }}
      backoffLimitPerIndex: 1 {{- /* so that a corrupt file in one shard does not stop the others */}}
      template:
        metadata:
          labels: {{- include "dedup-sidecar.releaseLabels" . | nindent 12 }}
            app.kubernetes.io/component: archive
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          enableServiceLinks: false
          securityContext: {{- toYaml $archive.podSecurityContext | nindent 12 }}
          {{- range $key, $value := merge (pick $archive "nodeSelector" "tolerations") (pick .Values "serviceAccountName" "imagePullSecrets") }}
          {{- with $value }}
          {{- dict $key . | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          containers:
            - name: archive
              image: {{ include "dedup-sidecar.archiveImage" . | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              command: [sidecar, archive, /data]
              args:
                - --jobs={{ int $archive.jobs }}
                - --shard=$(JOB_COMPLETION_INDEX)/{{ int $archive.shards }}
                {{- range $archive.args }}
                - {{ replace "$" "$$" . | toJson }} {{- /* the kubelet reads $$ as $, and would expand $(NAME) */}}
                {{- end }}
              resources: {{- toYaml $archive.resources | nindent 16 }}
              securityContext: {{- mergeOverwrite (deepCopy .Values.securityContext) $archive.securityContext | toYaml | nindent 16 }}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: data, mountPath: /data{{ with $archive.subPath }}, subPath: {{ quote . }}{{ end }}}
                - {name: tmp, mountPath: /tmp}
          volumes:
            - name: data
              persistentVolumeClaim:
                claimName: {{ required "archive.existingClaim must name the claim that holds the archive" $archive.existingClaim | quote }}
            - name: tmp
              emptyDir: {}
{{- end }}
