# A pod on each node, with its state on the host.
mode: node
listen:
  forward: {enabled: true, to: {address: "aggregator:24224"}}
tolerations: [{operator: Exists}]
tenants:
  default:
    rules: [{type: condense}]
serviceMonitor: {enabled: true}
