# The sidecar, between sender.yaml or sender-grpc.yaml and receiver.yaml.
listen:
  admin: {address: "127.0.0.1:9464"}
  otlp:
    address: 127.0.0.1:4327
    http_address: 127.0.0.1:4328
    to: {address: "127.0.0.1:4318", protocol: http}

tenants:
  default:
    rules:
      - {type: condense}
