# Values for the official opentelemetry-collector chart (0.170), as a DaemonSet. Metrics and traces stay as they are.
# The sidecar's rules are in the release dedup-sidecar, which you install first with `overlay: opentelemetry-collector`.
#
#   the pipeline `logs` -> sidecar -> the pipeline `logs/deduped` -> your exporters
#
# While your exporters are down, the sidecar fills its state folder, then the Collector fills its queue on the host's
# disk, and then it stops reading logs.

mode: daemonset

image:
  repository: ghcr.io/open-telemetry/opentelemetry-collector-releases/opentelemetry-collector-k8s
command:
  name: otelcol-k8s

presets:
  # With checkpoints the Collector runs as root, and has the host's /var/lib/otelcol as `file_storage`.
  logsCollection: {enabled: true, storeCheckpoints: true}

config:
  receivers:
    # A node's first pod has no positions, and would skip what was written since the old pod stopped. The chart calls
    # the name `filelog` deprecated, but its preset overrides this option under the new one.
    filelog: {start_at: beginning}
    file_log:
      retry_on_failure: {max_elapsed_time: 0s} # by default lines are dropped after five minutes of retries
    otlp/deduped:
      protocols:
        grpc: {endpoint: "127.0.0.1:4319"}
  exporters:
    otlp_grpc/sidecar:
      endpoint: 127.0.0.1:4327
      tls: {insecure: true}
      retry_on_failure: {max_elapsed_time: 0s}
      sending_queue: {storage: file_storage, block_on_overflow: true}
    # Put your own exporters here. With no queue and no retries, one reports each failure to the sidecar, which keeps
    # the records and sends them again.
    otlp_grpc/backend:
      endpoint: backend.logging.svc:4317
      tls: {insecure: true}
      retry_on_failure: {enabled: false}
      sending_queue: {enabled: false}
  service:
    pipelines:
      # Neither has the `batch` processor, which acknowledges records that are only in memory.
      logs:
        processors: [memory_limiter]
        exporters: [otlp_grpc/sidecar]
      logs/deduped:
        receivers: [otlp/deduped]
        exporters: [otlp_grpc/backend]

# Helm replaces lists: add your own init containers, and your own volumes below, to these.
initContainers:
  # The kubelet makes the host's folder for root. This hands it to the sidecar's user.
  - name: sidecar-state-owner
    image: &image dedup-sidecar:0.2.0 # none is published: name your own build
    command: [chown, "65532", /var/lib/sidecar]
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
      - {name: sidecar-state, mountPath: /var/lib/sidecar}
  - name: dedup-sidecar
    image: *image
    restartPolicy: Always # a native sidecar: it starts before the Collector and stops after it
    command: [sidecar, serve]
    env:
      - {name: SIDECAR_CONFIG, value: /etc/sidecar}
      - {name: SIDECAR_ADMIN, value: "127.0.0.1:9464"}
      - name: SIDECAR_ADMIN_TOKEN
        valueFrom:
          secretKeyRef: {name: dedup-sidecar-admin-token, key: token, optional: true}
    envFrom: # the bucket's credentials, and any variable that the rules use
      - secretRef: {name: dedup-sidecar-env, optional: true}
    ports:
      - {name: sidecar-admin, containerPort: 9464}
    # There is no startup probe, so the Collector starts and buffers even if the sidecar cannot.
    livenessProbe:
      httpGet: {path: /healthz, port: sidecar-admin}
      initialDelaySeconds: 300 # on a busy node a start is slow, and a restart would only begin it again
      timeoutSeconds: 5
      failureThreshold: 6
    lifecycle:
      preStop:
        exec:
          command: [sidecar, drain, --wait, 10s]
    resources: # see docs/guides/kubernetes.md; keep the limit equal to that in the release dedup-sidecar
      requests: {cpu: 75m, memory: 128Mi}
      limits: {memory: 360Mi}
    securityContext:
      runAsNonRoot: true
      runAsUser: 65532
      runAsGroup: 65532
      readOnlyRootFilesystem: true
      allowPrivilegeEscalation: false
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
    volumeMounts:
      - {name: sidecar-config, mountPath: /etc/sidecar, readOnly: true}
      - {name: sidecar-teams, mountPath: /etc/sidecar-teams, readOnly: true}
      - {name: sidecar-tmp, mountPath: /tmp}
      - {name: sidecar-state, mountPath: /var/lib/sidecar}

extraVolumes:
  # Add the ConfigMaps of `existingConfigMap` to the first of these, and those of `teams.existingConfigMaps` to the second.
  - name: sidecar-config
    projected:
      sources:
        - configMap: {name: dedup-sidecar, optional: true}
  - name: sidecar-teams
    projected:
      sources:
        - configMap: {name: dedup-sidecar-team-files, optional: true}
  - name: sidecar-tmp
    emptyDir: {}
  - name: sidecar-state # outlives the pod; each release on a node needs a path of its own
    hostPath: {path: /var/lib/dedup-sidecar/opentelemetry-collector, type: DirectoryOrCreate}

# The Collector goes on listening while the sidecar's preStop drains into it. The sleep action needs Kubernetes 1.30.
lifecycleHooks:
  preStop:
    sleep: {seconds: 10}
terminationGracePeriodSeconds: 75

rollout:
  rollingUpdate: {maxUnavailable: 10%}

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose Service and podMonitor find these pods
