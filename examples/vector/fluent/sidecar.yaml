# The sidecar, between Fluent Bit (../../fluent-bit/forward/sender.yaml) and receiver.yaml.
listen:
  admin: {address: "127.0.0.1:9464"}
  forward:
    address: 127.0.0.1:24225
    to: {address: "127.0.0.1:24224"}

tenants:
  default:
    rules:
      - {type: condense}
