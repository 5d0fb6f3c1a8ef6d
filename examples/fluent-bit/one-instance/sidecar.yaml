# The sidecar, beside fluent-bit.yaml.
listen:
  admin: {address: "127.0.0.1:9464"}
  forward:
    address: 127.0.0.1:24225
    to:
      address: 127.0.0.1:24224
      spool_after: 2s               # on reload and stop, Fluent Bit takes no input until it is acknowledged

state:
  dir: state                        # on a volume that outlives the pod

tenants:
  default:
    rules:
      - {type: condense}
