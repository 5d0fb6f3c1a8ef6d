# Values for the official fluent-bit chart (0.58), as a DaemonSet. Your inputs and filters stay as they are.
#
#   inputs -> filters -> sidecar -> a forward input, as deduped.TAG -> your outputs
#
# While your outputs are down, the forward input buffers on the host's disk. It pauses only when chunks come quickly,
# so a slow stream can fill that disk in a long outage. After a pause, the sidecar fills its state folder, and then your
# inputs fill up. Give each of them a Mem_Buf_Limit, as the chart's `tail` input has.

config:
  outputs: |
    # Fluent Bit adds this to the chart's own [SERVICE] section. A chunk is about 2 MB.
    [SERVICE]
        storage.path /var/lib/fluent-bit
        storage.max_chunks_up 8

    [OUTPUT]
        Name forward
        Match kube.*
        Host 127.0.0.1
        Port 24225
        Require_ack_response On
        Retry_Limit no_limits
        net.io_timeout 60s

    # It acknowledges what it has buffered, so the buffer is on disk. Mem_Buf_Limit does not apply to such an input:
    # this one pauses when storage.max_chunks_up chunks are in memory at once.
    [INPUT]
        Name forward
        Listen 127.0.0.1
        Port 24224
        Tag_Prefix deduped.
        storage.type filesystem
        storage.pause_on_chunks_overlimit On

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

  extraFiles:
    # The chart reads this as a template, so write two opening braces as {{ "{{" }}.
    sidecar.yaml: |
      listen:
        # With no Secret the token is blank, which lets nobody pause or tap.
        admin: {address: "0.0.0.0:9464", token: "${SIDECAR_ADMIN_TOKEN:- }"}
        forward:
          address: 127.0.0.1:24225
          to: {address: "127.0.0.1:24224", spool_after: 2s}
      state: {dir: /var/lib/sidecar/state}
      tenant_from: kubernetes.namespace_name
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
    restartPolicy: Always # a native sidecar: it starts before Fluent Bit and stops after it
    command: [sidecar, serve]
    env:
      - {name: SIDECAR_CONFIG, value: /etc/sidecar/sidecar.yaml}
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
      - {name: config, mountPath: /etc/sidecar, readOnly: true}
      - {name: sidecar-tmp, mountPath: /tmp}
      - {name: sidecar-state, mountPath: /var/lib/sidecar}

extraVolumes:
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

podLabels:
  dedup-sidecar/monitor: dedup-sidecar # the release whose podMonitor scrapes these pods
