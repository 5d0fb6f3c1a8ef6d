# What a parent chart puts under `dedup-sidecar:` when its shipper is both the sender and the next hop.
mode: sidecar
listen:
  forward: {enabled: true, to: {address: "127.0.0.1:24224"}}
persistence: {volumeName: data}
tenants:
  default:
    rules: [{type: deduplicate, fields: [log], window: 60s}]
podMonitor: {enabled: true}
