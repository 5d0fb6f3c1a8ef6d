# The OpenTelemetry Collector: app.log -> the sidecar, over OTLP/HTTP.
receivers:
  file_log:
    include: [app.log]
    start_at: beginning

exporters:
  otlp_http:
    endpoint: http://127.0.0.1:4328
    retry_on_failure:
      max_elapsed_time: 0s          # by default a request is dropped after five minutes of retries
    sending_queue:
      block_on_overflow: true       # by default records are dropped once 1,000 requests are waiting

service:
  telemetry:
    metrics: {level: none}          # by default it takes localhost:8888, so a second Collector cannot start
  pipelines:
    logs: {receivers: [file_log], exporters: [otlp_http]}
