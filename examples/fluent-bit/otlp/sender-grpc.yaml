# Fluent Bit: app.log -> the sidecar, over OTLP/gRPC.
service:
  flush: 1
  storage.path: sender-buffer
  scheduler.base: 1                 # retry after seconds, not after as much as half an hour
  scheduler.cap: 10

pipeline:
  inputs:
    - name: tail
      path: app.log
      tag: app
      read_from_head: true
      db: tail.db                   # remember the place in the file
      storage.type: filesystem      # keep unsent chunks through a restart
  outputs:
    - name: opentelemetry
      match: "*"
      host: 127.0.0.1
      port: 4327
      grpc: on
      net.keepalive: off            # a request on a reused gRPC connection may fail, and be dropped
      retry_limit: no_limits        # by default a chunk is dropped after its second attempt
      batch_size: 200000            # one request a chunk: of several, only the last one's failure is retried
      logs_body_key: $log           # with the next line; by default the fields beside `log` are dropped
      logs_body_key_attributes: true
      net.io_timeout: 60s
