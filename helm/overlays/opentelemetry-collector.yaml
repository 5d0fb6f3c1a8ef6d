# Values for the official opentelemetry-collector chart (0.170), as a DaemonSet. Metrics and traces stay as they are.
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

extraManifests:
  - apiVersion: v1
    kind: ConfigMap
    metadata:
      name: "{{ .Release.Name }}-dedup-sidecar"
      namespace: '{{ include `opentelemetry-collector.namespace` . }}'
    data:
      # The chart reads this as a template, so write two opening braces as {{ "{{" }}.
      sidecar.yaml: |
        listen:
          # With no Secret the token is blank, which lets nobody pause or tap.
          admin: {address: "0.0.0.0:9464", token: "${SIDECAR_ADMIN_TOKEN:- }"}
          otlp:
            address: 127.0.0.1:4327
            http_address: 127.0.0.1:4328
            to: {address: "127.0.0.1:4319", protocol: grpc, spool_after: 2s}
        state: {dir: /var/lib/sidecar/state}
        tenant_from: resource["k8s.namespace.name"]
        tenants:
          default:
            rules:
              # A dry run drops nothing, and `sidecar top` shows what it would save. To go live, remove
              # `dry_run: true` and run `helm upgrade` again.
              - {type: condense, dry_run: true}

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
      - name: SIDECAR_ADMIN_TOKEN # for `sidecar pause` and `sidecar tap`; docs/guides/kubernetes.md makes the Secret
        valueFrom:
          secretKeyRef: {name: dedup-sidecar-admin-token, key: token, optional: true}
    ports:
      - {name: sidecar-admin, containerPort: 9464}
    startupProbe:
      httpGet: {path: /healthz, port: sidecar-admin}
      periodSeconds: 1
      timeoutSeconds: 5
      failureThreshold: 120
    livenessProbe:
      httpGet: {path: /healthz, port: sidecar-admin}
      timeoutSeconds: 5
      failureThreshold: 6
    lifecycle:
      preStop:
        exec:
          command: [sidecar, drain, --wait, 10s]
    resources: # enough for the default budgets; nothing checks it if you raise them (docs/guides/sizing.md)
      requests: {cpu: 100m, memory: 320Mi}
      limits: {memory: 320Mi}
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
      - {name: sidecar-tmp, mountPath: /tmp}
      - {name: sidecar-state, mountPath: /var/lib/sidecar}

extraVolumes:
  - name: sidecar-config
    configMap: {name: "{{ .Release.Name }}-dedup-sidecar"}
  - name: sidecar-tmp
    emptyDir: {}
  - name: sidecar-state # outlives the pod; each release on a node needs a path of its own
    hostPath: {path: /var/lib/dedup-sidecar/opentelemetry-collector, type: DirectoryOrCreate}

# The Collector goes on listening while the sidecar's preStop drains into it. The sleep action needs Kubernetes 1.30.
lifecycleHooks:
  preStop:
    sleep: {seconds: 10}
terminationGracePeriodSeconds: 75

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose podMonitor scrapes these pods
