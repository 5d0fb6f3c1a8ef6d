# The options that fit each file in helm/overlays. The shipper is both the sender and the next hop.
fluent-bit:
  tenant_from: kubernetes.namespace_name
  listen:
    forward:
      address: 127.0.0.1:24225
      to: {address: "127.0.0.1:24224", spool_after: 2s}
vector:
  tenant_from: kubernetes.pod_namespace
  listen:
    vector:
      address: 127.0.0.1:6001
      to: {address: "127.0.0.1:6000", spool_after: 2s}
opentelemetry-collector:
  tenant_from: resource["k8s.namespace.name"]
  listen:
    otlp:
      address: 127.0.0.1:4327
      http_address: 127.0.0.1:4328
      to: {address: "127.0.0.1:4319", protocol: grpc, spool_after: 2s}
