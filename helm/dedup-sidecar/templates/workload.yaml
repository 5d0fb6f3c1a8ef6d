{{- $kind := include "dedup-sidecar.kind" . }}
{{- if and $kind (not .Values.eraseHosts) }}
{{- $name := include "dedup-sidecar.fullname" . }}
{{- $selector := include "dedup-sidecar.selectorLabels" . | fromYaml }}
{{- $persistence := .Values.persistence }}
{{- $onHost := and (eq $kind "DaemonSet") $persistence.enabled }}
apiVersion: apps/v1
kind: {{ $kind }}
{{ include "dedup-sidecar.metadata" (dict "root" .) }}
spec:
  {{- if and (ne $kind "DaemonSet") (not .Values.autoscaling.enabled) }}
  replicas: {{ int .Values.replicaCount }}
  {{- end }}
  {{- if eq $kind "DaemonSet" }}
  updateStrategy: {{- .Values.updateStrategy | default (dict "rollingUpdate" (dict "maxUnavailable" "10%")) | toYaml | nindent 4 }}
  {{- end }}
  {{- if eq $kind "StatefulSet" }}
  serviceName: {{ $name }}-metrics
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - apiVersion: v1
      kind: PersistentVolumeClaim
      metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with $persistence.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson $persistence.size }}}
  {{- end }}
  selector:
    matchLabels: {{- toYaml $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- merge (dict) $selector .Values.podLabels | toYaml | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ include "dedup-sidecar.graceSeconds" . }}
      securityContext: {{- toYaml .Values.podSecurityContext | nindent 8 }}
      {{- range $key := list "serviceAccountName" "imagePullSecrets" "priorityClassName" "nodeSelector" "tolerations" "affinity" "topologySpreadConstraints" }}
      {{- with get $.Values $key }}
      {{- dict $key . | toYaml | nindent 6 }}
      {{- end }}
      {{- end }}
      {{- if and (ne $kind "DaemonSet") (not .Values.topologySpreadConstraints) }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- toYaml $selector | nindent 14 }}
      {{- end }}
      {{- if and $onHost $persistence.setOwner }}
      {{- $user := required "persistence.setOwner needs securityContext.runAsUser" .Values.securityContext.runAsUser }}
      initContainers:
        - name: sidecar-state-owner
          image: {{ include "dedup-sidecar.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [chown, "{{ int $user }}", /var/lib/sidecar]
          resources:
            requests: {cpu: 10m, memory: 32Mi}
            limits: {memory: 32Mi}
          securityContext:
            runAsNonRoot: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL], add: [CHOWN]}
          volumeMounts:
            - {name: state, mountPath: /var/lib/sidecar}
      {{- end }}
      containers: {{- include "dedup-sidecar.container" . | nindent 8 }}
      volumes: {{- include "dedup-sidecar.volumes" . | nindent 8 }}
        {{- if $onHost }}
        - name: state
          hostPath:
            path: {{ include "dedup-sidecar.hostFolder" . | quote }}
            type: DirectoryOrCreate
        {{- end }}
{{- end }}
