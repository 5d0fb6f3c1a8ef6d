# The sidecar, between sender.yaml and receiver.yaml.
listen:
  admin: {address: "127.0.0.1:9464"}
  vector:
    address: 127.0.0.1:6001
    to: {address: "127.0.0.1:6000"}

tenants:
  default:
    rules:
      - {type: condense}
