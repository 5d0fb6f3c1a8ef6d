# One Fluent Bit as both sender and next hop: app.log -> the sidecar -> out.jsonl.
service:
  flush: 1
  grace: 10                         # longer than the sidecar's to.spool_after
  hot_reload: on
  storage.path: buffer
  scheduler.base: 1
  scheduler.cap: 10

pipeline:
  inputs:
    - name: tail
      path: app.log
      tag: app
      read_from_head: true
      db: tail.db                   # remember the place in the file
      storage.type: filesystem      # keep unsent chunks through a restart
    - name: forward
      listen: 127.0.0.1
      port: 24224
      tag_prefix: deduplicated.     # what comes back must not match the output to the sidecar
      storage.type: filesystem
  outputs:
    - name: forward
      match: app
      host: 127.0.0.1
      port: 24225
      require_ack_response: true
      retry_limit: no_limits
      net.io_timeout: 60s
    - name: file
      match: deduplicated.*
      path: .
      file: out.jsonl
      format: plain
      retry_limit: no_limits
