# Vector as the next hop: OTLP -> out.jsonl. Run it with ../../otelcol/sidecar.yaml.
data_dir: .

sources:
  sidecar:
    type: opentelemetry
    grpc: {address: "127.0.0.1:4317"}
    http: {address: "127.0.0.1:4318"}

sinks:
  out:
    type: file
    inputs: [sidecar.logs]
    path: out.jsonl
    encoding: {codec: json}
    acknowledgements:
      enabled: true                 # by default the source answers as soon as events are queued in memory
