# Values for the official vector chart (0.57), as an agent.
#
#   kubernetes_logs -> sidecar -> the source `deduped` -> your sinks

role: Agent

image:
  tag: 0.57.0-distroless-libc # `routing` below needs Vector 0.57 or newer, and the chart's default is 0.56

# This replaces the chart's whole default configuration.
customConfig:
  data_dir: /vector-data-dir
  api: {enabled: true, address: "127.0.0.1:8686"} # whoever reaches it can read every record with `vector tap`
  sources:
    kubernetes_logs: {type: kubernetes_logs}
    deduped: {type: vector, address: "127.0.0.1:6000"}
  sinks:
    sidecar:
      type: vector
      inputs: [kubernetes_logs]
      routing: {endpoints: ["http://127.0.0.1:6001"]}
      batch: {max_bytes: 4000000} # by default there is no limit, and a batch past limits.chunk_size is dropped
    # Put your own sinks here. With acknowledgements, the sidecar keeps its output until they have delivered it.
    stdout:
      type: console
      inputs: [deduped]
      encoding: {codec: json}
      acknowledgements: {enabled: true}

# With customConfig the chart would publish the loopback port of `deduped`.
containerPorts:
  - {name: api, containerPort: 8686}
service: {enabled: false}
serviceHeadless: {enabled: false}

extraObjects:
  - apiVersion: v1
    kind: ConfigMap
    metadata:
      name: vector-dedup-sidecar
      namespace: "{{ .Release.Namespace }}"
    data:
      # The chart reads this as a template, so write two opening braces as {{ "{{" }}.
      sidecar.yaml: |
        listen:
          # With no Secret the token is blank, which lets nobody pause or tap.
          admin: {address: "0.0.0.0:9464", token: "${SIDECAR_ADMIN_TOKEN:- }"}
          vector:
            address: 127.0.0.1:6001
            to: {address: "127.0.0.1:6000", spool_after: 2s}
        state: {dir: /var/lib/sidecar/state}
        tenant_from: kubernetes.pod_namespace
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
    restartPolicy: Always # a native sidecar: it starts before Vector and stops after it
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
    configMap: {name: vector-dedup-sidecar}
  - name: sidecar-tmp
    emptyDir: {}
  - name: sidecar-state # outlives the pod; each release on a node needs a path of its own
    hostPath: {path: /var/lib/dedup-sidecar/vector, type: DirectoryOrCreate}

# Vector goes on listening while the sidecar's preStop drains into it. The sleep action needs Kubernetes 1.30.
lifecycle:
  preStop:
    sleep: {seconds: 10}
terminationGracePeriodSeconds: 95

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose podMonitor scrapes these pods
