# A gateway that retains dropped records on its claims, and moves them on to a bucket.
listen:
  forward: {enabled: true, to: {address: "aggregator:24224"}}
retain: {enabled: true, url: "s3://logs/retained", existingSecret: bucket}
persistence: {size: 3Gi}
tenants:
  default:
    rules: [{type: condense}]
