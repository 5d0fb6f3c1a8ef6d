{{- if .Values.eraseHosts }}
{{- if not (or .Values.overlay (eq .Values.mode "node")) }}
{{- fail "eraseHosts is for mode node and for an overlay; elsewhere the records are on claims, which you delete" }}
{{- end }}
{{- $labels := include "dedup-sidecar.releaseLabels" . | fromYaml | merge (dict "app.kubernetes.io/component" "erase") }}
apiVersion: apps/v1
kind: DaemonSet
{{ include "dedup-sidecar.metadata" (dict "root" . "suffix" "-erase") }}
spec:
  selector:
    matchLabels: {{- toYaml $labels | nindent 6 }}
  template:
    metadata:
      labels: {{- toYaml $labels | nindent 8 }}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1
      tolerations: [{operator: Exists}]
      {{- with .Values.imagePullSecrets }}
      imagePullSecrets: {{- toYaml . | nindent 8 }}
      {{- end }}
      initContainers:
        - name: erase
          image: {{ include "dedup-sidecar.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command:
            - sh
            - -ec
            - |
              cd /var/lib/sidecar
              if [ -e state/lock ] && ! flock --nonblock state/lock true; then
                echo "A server still runs on this node, so nothing was erased." >&2
                exit 1
              fi
              rm -rf state retained
          resources: &resources
            requests: {cpu: 10m, memory: 16Mi}
            limits: {memory: 64Mi}
          securityContext:
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [DAC_OVERRIDE]}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: state, mountPath: /var/lib/sidecar}
      {{- /* A pod is ready once its node is erased, so `kubectl rollout status` tells when all are. */}}
      containers:
        - name: done
          image: {{ include "dedup-sidecar.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [sleep, infinity]
          resources: *resources
          securityContext: {{- toYaml .Values.securityContext | nindent 12 }}
      volumes:
        - name: state
          hostPath: {path: {{ include "dedup-sidecar.hostFolder" . | quote }}, type: DirectoryOrCreate}
{{- end }}
