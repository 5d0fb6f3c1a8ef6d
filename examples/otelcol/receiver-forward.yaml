# The OpenTelemetry Collector as the next hop: Forward -> out.jsonl. Run it with ../fluent-bit/forward/sidecar.yaml.
receivers:
  fluent_forward: {endpoint: "127.0.0.1:24224"}

exporters:
  file: {path: out.jsonl, append: true}

service:
  telemetry:
    metrics: {level: none}          # by default it takes localhost:8888, so a second Collector cannot start
  pipelines:
    logs: {receivers: [fluent_forward], exporters: [file]}
