# A gateway with everything on.
listen:
  grpc: {enabled: true}
  forward: {enabled: true, to: {address: "aggregator:24224"}}
  vector: {enabled: true, to: {address: "aggregator:6000"}}
  otlp: {enabled: true, to: {address: "collector:4317", headers: {authorization: "Bearer ${COLLECTOR_TOKEN}"}}}
env:
  - {name: COLLECTOR_TOKEN, valueFrom: {secretKeyRef: {name: collector, key: token}}}
config: {tenant_from: kubernetes.namespace_name}
tenants:
  default:
    rules: [{type: condense}]
autoscaling: {enabled: true}
serviceMonitor: {enabled: true}
prometheusRule: {enabled: true}
dashboard: {enabled: true}
