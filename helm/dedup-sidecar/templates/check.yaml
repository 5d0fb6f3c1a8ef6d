{{- /* A hook runs `sidecar check` on the new configuration. If that fails, Helm stops, and no pod ever sees it. */}}
{{- if .Values.overlay }}
{{- $hook := dict "helm.sh/hook" "pre-install,pre-upgrade" "helm.sh/hook-delete-policy" "before-hook-creation,hook-succeeded" }}
apiVersion: v1
kind: ConfigMap
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-check" "annotations" (merge (dict "helm.sh/hook-weight" "-1") $hook)) }}
data: {{- include "dedup-sidecar.files" . | nindent 2 }}
---
apiVersion: batch/v1
kind: Job
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-check" "annotations" (merge (dict "helm.sh/hook-output-log-policy" "hook-failed") $hook)) }}
spec:
  backoffLimit: 0
  template:
    metadata:
      labels: {{- include "dedup-sidecar.releaseLabels" . | nindent 8 }}
        app.kubernetes.io/component: check
    spec:
      restartPolicy: Never
      {{- include "dedup-sidecar.podOptions" . | nindent 6 }}
      containers:
        - name: check
          image: {{ include "dedup-sidecar.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sidecar, check]
          {{- include "dedup-sidecar.variables" . | nindent 10 }}
          resources: {{- include "dedup-sidecar.resources" . | nindent 12 }}
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts: {{- include "dedup-sidecar.fileMounts" . | nindent 12 }}
      volumes:
        - name: sidecar-config
          projected:
            sources:
              - configMap: {name: "{{ include "dedup-sidecar.fullname" . }}-check"}
              {{- with .Values.existingConfigMap }}
              - configMap: {name: {{ quote . }}}
              {{- end }}
        {{- /* It is empty, so that one team's mistake cannot block an upgrade. */}}
        - name: sidecar-teams
          emptyDir: {}
        {{- include "dedup-sidecar.otherFileVolumes" . | nindent 8 }}
{{- end }}
