# Fluent Bit as the next hop: OTLP -> out.jsonl.
service:
  flush: 1
  storage.path: receiver-buffer

pipeline:
  inputs:
    - name: opentelemetry
      listen: 127.0.0.1
      port: 4318
      storage.type: filesystem      # it answers once it has buffered, so the buffer must outlive it
  outputs:
    - name: file
      match: "*"
      path: .
      file: out.jsonl
      format: plain
      retry_limit: no_limits
