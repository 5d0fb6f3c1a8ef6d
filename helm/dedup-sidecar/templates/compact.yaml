{{- $compact := .Values.retain.compact }}
{{- $bucket := include "dedup-sidecar.bucket" . }}
{{- if and $bucket $compact.enabled (include "dedup-sidecar.hasServers" .) (not .Values.eraseHosts) }}
{{- $envFrom := .Values.envFrom | default list }}
{{- with .Values.retain.existingSecret }}
{{- $envFrom = append $envFrom (dict "secretRef" (dict "name" .)) }}
{{- end }}
{{- /* It gets the server's files, such as a bucket's certificate authority, and none of its disks. */}}
{{- $files := include "dedup-sidecar.extraFiles" . | fromJson }}
apiVersion: batch/v1
kind: CronJob
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-compact") }}
spec:
  schedule: {{ quote $compact.schedule }}
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 0 {{- /* the next hour's run goes on from where this one stopped */}}
      template:
        metadata:
          labels: {{- include "dedup-sidecar.releaseLabels" . | nindent 12 }}
            app.kubernetes.io/component: compact
        spec:
          restartPolicy: Never
          {{- include "dedup-sidecar.podOptions" . | nindent 10 }}
          containers:
            - name: compact
              image: {{ include "dedup-sidecar.archiveImage" . | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              command: [sidecar, compact]
              args:
                - {{ print "--dir=" $bucket | replace "$" "$$" | toJson }} {{- /* the kubelet would expand $(NAME) */}}
              {{- with .Values.env }}
              env: {{- toYaml . | nindent 16 }}
              {{- end }}
              {{- with $envFrom }}
              envFrom: {{- toYaml . | nindent 16 }}
              {{- end }}
              resources: {{- toYaml $compact.resources | nindent 16 }}
              securityContext: {{- toYaml .Values.securityContext | nindent 16 }}
              terminationMessagePolicy: FallbackToLogsOnError
              volumeMounts:
                - {name: sidecar-tmp, mountPath: /tmp}
                {{- range $index, $name := .Values.secretMounts }}
                - {name: sidecar-secret-{{ $index }}, mountPath: {{ print "/etc/sidecar-secrets/" $name | quote }}, readOnly: true}
                {{- end }}
                {{- range .Values.extraVolumeMounts }}
                {{- if hasKey $files .name }}
                - {{ toJson . }}
                {{- end }}
                {{- end }}
          volumes: {{- include "dedup-sidecar.otherFileVolumes" . | nindent 12 }}
{{- end }}
