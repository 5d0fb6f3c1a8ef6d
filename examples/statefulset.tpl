{{- /* A template for your own chart, which has dedup-sidecar as a dependency with `mode: sidecar`.
A Deployment with one claim can have only one replica, and needs `strategy: {type: Recreate}`, because a new pod takes no
records while the old one has the state folder. */}}
{{- $sidecar := index .Subcharts "dedup-sidecar" }}
apiVersion: apps/v1
kind: StatefulSet
metadata: {name: shop}
spec:
  selector: {matchLabels: {app: shop}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 2Gi}}}
  template:
    metadata:
      labels: {{- include "dedup-sidecar.podLabels" $sidecar | nindent 8 }}
        app: shop
    spec:
      terminationGracePeriodSeconds: {{ include "dedup-sidecar.graceSeconds" $sidecar }}
      # Without that policy, each mount would open the state files to the whole group.
      securityContext: {fsGroup: 65532, fsGroupChangePolicy: OnRootMismatch}
      initContainers: {{- include "dedup-sidecar.container" $sidecar | nindent 8 }}
      containers: [{name: shop, image: shop}]
      volumes: {{- include "dedup-sidecar.volumes" $sidecar | nindent 8 }}
