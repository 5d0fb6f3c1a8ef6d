# -- `gateway`: replicas behind a Service. `node`: a pod on each node. `sidecar`: only the configuration, for a parent
# chart that includes the container. `none`: no server, for an overlay or for the archive job.
mode: gateway

# -- With `mode: none`, configure the sidecars of this file in helm/overlays: `fluent-bit`, `vector` or
# `opentelemetry-collector`. Helm then checks the rules before each upgrade.
overlay: ""

# -- The switch for the whole fleet: no rule drops, holds or merges any tenant's records. A change needs no restart.
paused: false

# -- Node and overlay: delete the state and the retained records from every host, as the last step before you uninstall.
eraseHosts: false

# -- Replaces the name of every object, which is otherwise made from the release's.
fullnameOverride: ""

image:
  # -- No image is published. Run `make image`, push the result, and name it here.
  repository: dedup-sidecar
  # -- By default, the chart's appVersion.
  tag: ""
  # -- `sha256:...`. Wins over the tag.
  digest: ""
  # -- When the kubelet pulls it.
  pullPolicy: IfNotPresent
# -- Such as `[{name: registry}]`.
imagePullSecrets: []

# -- Rules by tenant name, as under `tenants` in the server's configuration. A change needs no restart.
# With none, every record passes. Start with the rule below, and remove `dry_run` when you like what it would save.
tenants: {}
#  default:
#    rules:
#      - {type: condense, dry_run: true}

# -- A ConfigMap of yours with more tenants: keys that end in `.yaml`, each with a `tenants:` map. Also reloaded.
# A mistake in it affects every tenant, so put the files that teams own under `teams`.
existingConfigMap: ""

# The server's `tenants_dir`, where a mistake in a file affects only that team. A changed file needs no restart.
teams:
  # -- Each team's file by its tenant's name, as a map or as text, such as `{shop: {rules: [{type: condense}]}}`.
  files: {}
  # -- ConfigMaps of yours with keys such as `shop.yaml`. One that does not exist yet is skipped. With
  # `{name: shop-rules, tenants: [shop]}`, only those tenants' files are read from it. A change to this list replaces the pods.
  existingConfigMaps: []

# The token for `sidecar top`, `drain`, `pause` and the like. The container has it, so `kubectl exec` needs nothing more.
adminToken:
  # -- With no token, nobody can pause or tap, and any container in the pod can read the status and drain the server.
  enabled: true
  # -- A Secret of yours with the token. Otherwise the chart makes one, which `helm template` changes on each run.
  existingSecret: ""
  # -- The key in that Secret.
  secretKey: token

# Beside `enabled` and its ports, a listener takes the server's own options: `to`, `tls`, `shared_key` and so on.
listen:
  # -- The family of the pods' addresses: `IPv4` or `IPv6`.
  ipFamily: IPv4
  # -- The Processor API. By default it is on only if no other listener is, or in mode `sidecar`, which is loopback.
  grpc: {enabled: null, port: 50051}
  # -- Fluent Bit and Fluentd. Needs `to`, such as `{address: "aggregator:24224"}`.
  forward: {enabled: false, port: 24225}
  # -- Vector's `vector` sink. Needs `to`.
  vector: {enabled: false, port: 6001}
  # -- OTLP over gRPC and HTTP. Needs `to`.
  otlp: {enabled: false, port: 4327, httpPort: 4328}
  # -- Metrics and probes. It is always on, in plain HTTP, and open to the pod's network.
  admin: {port: 9464}

# The server's other top-level options go here too, such as `tenant_from` and `exempt`.
config:
  # -- Memory for all rules.
  max_size: 64MiB
  # -- Memory for chunks being read, queued or remembered.
  max_in_flight: 32MiB
  limits:
    # -- The largest chunk. Lowering it is the cheapest way to a smaller memory limit.
    chunk_size: 32MiB

# -- Rendering fails if the memory limit cannot hold the budgets under `config`. The server uses one core at most.
# By default a gateway's replica requests 250m and 320Mi, and any other server 75m and 128Mi. With an overlay, give the
# same limit here as in your copy.
resources:
  requests: {}
  limits: {memory: 360Mi}

# -- Node: the DaemonSet's. By default, `{rollingUpdate: {maxUnavailable: 10%}}`.
updateStrategy: {}

shutdown:
  # -- How long `preStop` waits for the held records that it releases to be safe.
  drainSeconds: 10
  # -- How long SIGTERM may take after that. The pod's grace period is 5 seconds more than both.
  graceSeconds: 20

persistence:
  # -- A state folder, for held records, spooled output, dead letters and keys. A gateway with one is a StatefulSet.
  enabled: true
  # -- The most that the folder stores.
  maxSize: 1GiB
  # -- Gateway: each replica's claim, at least twice `maxSize`, plus `retain.maxSize` if records are retained on it.
  size: 2Gi
  # -- Gateway: by default, the cluster's default class.
  storageClass: ""
  # -- Node: the state is in NAMESPACE/NAME under this folder of the host. An overlay's is under the overlay's name.
  hostPath: /var/lib/dedup-sidecar
  # -- Node: the kubelet makes that folder for root, so an init container, as root, hands it to the server's user.
  setOwner: true
  # -- Sidecar: the volume of the application's pod to keep state on. It must outlive the pod. With none, no folder.
  volumeName: ""
  # -- With no volume that outlives the pod, let rules hold records, and let retained records wait for their bucket in
  # an emptyDir. A crash, or the loss of the pod, then loses those records. A record that the next hop refuses is
  # discarded, where it would block its tenant.
  acceptLoss: false

retain:
  # -- Keep every record that a rule drops, so that `sidecar recall` can bring it back. The records go in a folder
  # beside the state folder. A pod with no state folder needs `existingClaim`, or `url` and `persistence.acceptLoss`.
  enabled: false
  # -- How long to keep a record, in the folder or in the bucket.
  maxAge: 7d
  # -- The most that the folder stores. Past it, the oldest records go. With `url`, it bounds what waits for the bucket.
  maxSize: 1GiB
  # -- A claim of yours for the folder, which every pod shares. Pods on several nodes need ReadWriteMany.
  existingClaim: ""
  # -- A bucket that the records move on to, such as `s3://logs/retained`.
  url: ""
  # -- How often each server puts its new records in the bucket.
  uploadEvery: 30s
  # -- A Secret with the bucket's `AWS_` variables, such as AWS_ACCESS_KEY_ID. For a role, set `serviceAccountName`.
  existingSecret: ""
  compact:
    # -- With `url`, run `sidecar compact` from `archive.image`, which turns each finished hour into Parquet.
    # The servers' image cannot read those hours, so search them with `web`, or from that image.
    enabled: true
    # -- When, in UTC. An hour counts as finished five minutes after its end.
    schedule: "10 * * * *"
    # -- For its pod.
    resources:
      requests: {cpu: 500m, memory: 1Gi}
      limits: {memory: 1Gi}

valkey:
  # -- The Valkey or Redis for rules with `shared: true`, such as `redis://valkey:6379`, if it needs no password.
  address: ""
  # -- Or a Secret that holds the whole address, password included.
  existingSecret: ""
  # -- The key in that Secret.
  secretKey: address
  # -- The file of authorities for a `rediss://` address. See `secretMounts`.
  ca: ""

# -- Variables for `${NAME}` in the configuration. A token or password must come from a `secretKeyRef`.
env: []
# -- Whole Secrets or ConfigMaps as variables.
envFrom: []
# -- Secrets to mount, each at /etc/sidecar-secrets/NAME, for `tls` and `token_file`. A change needs no restart.
secretMounts: []
# -- More volumes for the pod.
extraVolumes: []
# -- More mounts for the server.
extraVolumeMounts: []

# -- Gateway: replicas, unless autoscaling is on.
replicaCount: 2
autoscaling:
  # -- Gateway: scale on CPU.
  enabled: false
  # -- The fewest replicas.
  minReplicas: 2
  # -- The most.
  maxReplicas: 8
  # -- The CPU to aim at for each replica, out of the 1000m that one can use.
  targetCPU: 600m
  # -- Passed through. Shrinking is slow because a replica that leaves takes its keys with it.
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 300}]
podDisruptionBudget:
  # -- Gateway: limit voluntary evictions.
  enabled: true
  # -- A number or a percentage.
  maxUnavailable: 1

service:
  # -- Per node, senders reach only their own node's pod.
  type: ClusterIP
  # -- `ClientIP` keeps a sender on one replica, so that its repeats meet their first copy.
  sessionAffinity: ClientIP
  # -- For the Service.
  annotations: {}

networkPolicy:
  # -- Gateway and node: let in only the peers below. It has no effect unless the cluster's network plugin enforces it.
  enabled: true
  # -- Who may send records, as any tenant unless tenants have tokens. By default, pods of this namespace.
  from: [{podSelector: {}}]
  # -- Who may read metrics, beside this release's own pods. By default, pods of any namespace.
  metricsFrom: [{namespaceSelector: {}}]
  # -- Egress rules. With none, egress is open. Remember DNS, next hops and Valkey.
  egress: []
  # -- More egress rules, which reach the bucket of `retain.url`. Rendering fails if `egress` has rules and this has none.
  bucketEgress: []

# -- For the server's pods. `fsGroup` makes a claim writable.
podSecurityContext:
  runAsNonRoot: true
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# -- For the server's container, and the archive job's.
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
  seccompProfile: {type: RuntimeDefault}
# -- An existing account. Its token is not mounted: nothing here calls Kubernetes.
serviceAccountName: ""
# -- For the server's pods.
podAnnotations: {}
# -- For the server's pods.
podLabels: {}
# -- For the server's pods.
priorityClassName: ""
# -- For the server's pods.
nodeSelector: {}
# -- For the server's pods. Per node, tolerate whatever the shipper does.
tolerations: []
# -- For the server's pods.
affinity: {}
# -- Gateway: by default, replicas prefer different nodes.
topologySpreadConstraints: []

serviceMonitor:
  # -- Have the Prometheus Operator scrape a gateway or the nodes.
  enabled: false
  # -- How often.
  interval: 30s
  # -- The labels that your Prometheus selects monitors by.
  labels: {}
podMonitor:
  # -- Have it scrape sidecars: the pods of this namespace whose label `dedup-sidecar/monitor` is this release's name.
  enabled: false
  # -- How often.
  interval: 30s
  # -- The labels that your Prometheus selects monitors by.
  labels: {}
prometheusRule:
  # -- The alerts of files/alerts.yaml, for this release's pods.
  enabled: false
  # -- The labels that your Prometheus selects rules by.
  labels: {}
  # -- The names of alerts to leave out.
  disabled: []
  # -- Where your copy of this repository can be read. Each alert's `runbook_url` is this, then docs/guides/operating.md.
  runbookBaseUrl: ""
dashboard:
  # -- files/dashboard.json in a ConfigMap. One serves every release.
  enabled: false
  # -- The labels that Grafana's dashboard loader selects by.
  labels: {grafana_dashboard: "1"}
  # -- Such as the Grafana folder.
  annotations: {}

web:
  # -- Run `sidecar web`, the search and savings pages, behind the Service NAME-web on port 8080.
  # Its options, such as `price`, go under `config.web`, and a tenant's `read_token` under `tenants`.
  enabled: false
  # -- For its pod.
  resources:
    requests: {cpu: 50m, memory: 192Mi}
    limits: {memory: 1Gi}
  ingress:
    # -- Publish it, over TLS.
    enabled: false
    # -- Such as `logs.example.com`.
    host: ""
    # -- By default, the cluster's default class.
    className: ""
    # -- The Secret with the host's certificate. By default, the controller's own certificate.
    tlsSecret: ""
    # -- For the Ingress.
    annotations: {}

archive:
  # -- Run `sidecar archive` on a schedule.
  enabled: false
  # The Dockerfile's `archive` target, since the server's image has no pyarrow.
  image:
    # -- By default, `image.repository`.
    repository: ""
    # -- By default, the server's tag followed by `-archive`.
    tag: ""
    # -- `sha256:...`. Wins over the tag. `image.digest` does not pin this image.
    digest: ""
  # -- When, in UTC.
  schedule: "30 2 * * *"
  # -- The claim that holds the archive. Shards on several nodes need ReadWriteMany.
  existingClaim: ""
  # -- The archive's root within that claim.
  subPath: ""
  # -- Pods, each with its share of the folders.
  shards: 1
  # -- Folders that each pod works on at once.
  jobs: 1
  # -- More arguments, such as `[--dry-run]`.
  args: []
  # -- Rendering fails if the memory limit cannot hold `jobs`.
  resources:
    requests: {cpu: "1", memory: 512Mi}
    limits: {memory: 512Mi}
  # -- Laid over `securityContext`. Set `runAsUser` and `runAsGroup` to the owner and group of the files.
  securityContext: {}
  # -- For its pods. An `fsGroup` would change the group of every file in the archive.
  podSecurityContext: {}
  # -- For its pods.
  nodeSelector: {}
  # -- For its pods.
  tolerations: []

# -- More objects, written as they are.
extraObjects: []
