# What the Fluent Bit overlay's sidecars read, with a bucket and the web page.
mode: none
overlay: fluent-bit
envFrom: [{secretRef: {name: dedup-sidecar-env}}]
retain: {enabled: true, url: "s3://logs/retained"}
web: {enabled: true, ingress: {enabled: true, host: logs.example.com}}
tenants:
  default:
    rules: [{type: condense}]
podMonitor: {enabled: true}
