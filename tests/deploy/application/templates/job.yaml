{{- $sidecar := index .Subcharts "dedup-sidecar" }}
apiVersion: batch/v1
kind: Job
metadata:
  name: application
spec:
  template:
    metadata:
      labels: {{- include "dedup-sidecar.podLabels" $sidecar | nindent 8 }}
    spec:
      restartPolicy: Never
      terminationGracePeriodSeconds: {{ include "dedup-sidecar.graceSeconds" $sidecar }}
      securityContext:
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      initContainers: {{- include "dedup-sidecar.container" $sidecar | nindent 8 }}
      containers:
        - name: application
          image: application:1.0.0
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
      volumes: {{- include "dedup-sidecar.volumes" $sidecar | nindent 8 }}
        - {name: data, persistentVolumeClaim: {claimName: application}}
