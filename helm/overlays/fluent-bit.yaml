# Values for the official fluent-bit chart (0.58), as a DaemonSet. Your filters stay as they are.
# The sidecar's rules are in the release dedup-sidecar, which you install first with `overlay: fluent-bit`.
#
#   inputs -> filters -> sidecar -> a forward input, as deduped.TAG -> your outputs
#
# The inputs buffer on the host's disk: the forward input while your outputs are down, and `tail` while the sidecar is.
# A long outage can fill that disk. To drop the oldest lines instead, give an output `storage.total_limit_size`.

config:
  # These are the chart's own inputs, with their positions and their buffers on the host. Without those, lines are lost
  # whenever the pod is replaced, so give any input of yours the same. Read_from_Head covers a container that starts
  # between two pods. It also makes the first pod on a node send that node's current log files from their start.
  inputs: |
    [INPUT]
        Name tail
        Path /var/log/containers/*.log
        multiline.parser docker, cri
        Tag kube.*
        Skip_Long_Lines On
        DB /var/lib/fluent-bit/tail.db
        Read_from_Head On
        storage.type filesystem

    [INPUT]
        Name systemd
        Tag host.*
        Systemd_Filter _SYSTEMD_UNIT=kubelet.service
        Read_From_Tail On
        DB /var/lib/fluent-bit/systemd.db
        storage.type filesystem

  outputs: |
    # Fluent Bit adds this to the chart's own [SERVICE] section.
    [SERVICE]
        storage.path /var/lib/fluent-bit
        # Each container has a chunk on the way to the sidecar, and one on the way back. Too few stall a full node.
        storage.max_chunks_up 512
        # Retries would otherwise come up to half an hour apart after an outage.
        scheduler.cap 30

    [OUTPUT]
        Name forward
        Match kube.*
        Host 127.0.0.1
        Port 24225
        Require_ack_response On
        Retry_Limit no_limits
        net.io_timeout 60s

    # It acknowledges what it has buffered, so the buffer is on disk.
    [INPUT]
        Name forward
        Listen 127.0.0.1
        Port 24224
        Tag_Prefix deduped.
        storage.type filesystem

    # Put your own outputs here. One that matches * would get the repeats as well.
    [OUTPUT]
        Name es
        Match deduped.kube.*
        Host elasticsearch-master
        Logstash_Format On
        Retry_Limit False

    [OUTPUT]
        Name es
        Match host.*
        Host elasticsearch-master
        Logstash_Format On
        Logstash_Prefix node
        Retry_Limit False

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
    restartPolicy: Always # a native sidecar: it starts before Fluent Bit and stops after it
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
    # There is no startup probe, so Fluent Bit starts and buffers even if the sidecar cannot.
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
    hostPath: {path: /var/lib/dedup-sidecar/fluent-bit, type: DirectoryOrCreate}
  - name: fluent-bit-buffer # the same goes for this one
    hostPath: {path: /var/lib/dedup-sidecar/fluent-bit-buffer, type: DirectoryOrCreate}

extraVolumeMounts:
  - {name: fluent-bit-buffer, mountPath: /var/lib/fluent-bit}

# Fluent Bit goes on listening while the sidecar's preStop drains into it. The sleep action needs Kubernetes 1.30.
lifecycle:
  preStop:
    sleep: {seconds: 10}
terminationGracePeriodSeconds: 45

updateStrategy:
  rollingUpdate: {maxUnavailable: 10%}

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose Service and podMonitor find these pods
