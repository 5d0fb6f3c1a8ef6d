# The OpenTelemetry Collector as the next hop: OTLP -> out.jsonl.
receivers:
  otlp:
    protocols:
      grpc: {endpoint: "127.0.0.1:4317"}
      http: {endpoint: "127.0.0.1:4318"}

exporters:
  file: {path: out.jsonl, append: true}

service:
  telemetry:
    metrics: {level: none}          # by default it takes localhost:8888, so a second Collector cannot start
  pipelines:
    logs: {receivers: [otlp], exporters: [file]}
