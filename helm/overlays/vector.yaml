# Values for the official vector chart (0.57), as an agent.
# The sidecar's rules are in the release dedup-sidecar, which you install first with `overlay: vector`.
#
#   kubernetes_logs -> sidecar -> the source `deduped` -> your sinks

role: Agent

image:
  tag: 0.57.0-distroless-libc # `routing` below needs Vector 0.57 or newer, and the chart's default is 0.56

# This replaces the chart's whole default configuration. The chart keeps `data_dir`, with the positions, on the host.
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
      buffer: {type: disk, max_size: 268435488} # the source's position moves on before the sidecar has the lines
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
      - name: SIDECAR_ADMIN_TOKEN
        valueFrom:
          secretKeyRef: {name: dedup-sidecar-admin-token, key: token, optional: true}
    envFrom: # the bucket's credentials, and any variable that the rules use
      - secretRef: {name: dedup-sidecar-env, optional: true}
    ports:
      - {name: sidecar-admin, containerPort: 9464}
    # There is no startup probe, so Vector starts and buffers even if the sidecar cannot.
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
    hostPath: {path: /var/lib/dedup-sidecar/vector, type: DirectoryOrCreate}

# Vector goes on listening while the sidecar's preStop drains into it. The sleep action needs Kubernetes 1.30.
lifecycle:
  preStop:
    sleep: {seconds: 10}
terminationGracePeriodSeconds: 95

updateStrategy:
  rollingUpdate: {maxUnavailable: 10%}

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose Service and podMonitor find these pods
