# A small gateway with no volume.
persistence: {enabled: false}
listen:
  forward: {enabled: true, to: {address: "aggregator:24224"}}
config: {max_size: 16MiB, max_in_flight: 8MiB, limits: {chunk_size: 4MiB}}
resources:
  requests: {memory: 128Mi}
  limits: {memory: 128Mi}
tenants:
  default:
    rules: [{type: condense}]
