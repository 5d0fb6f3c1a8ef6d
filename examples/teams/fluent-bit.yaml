# Three teams' files -> the sidecar -> back into this Fluent Bit -> out.jsonl.
service:
  flush: 1
  grace: 10                         # longer than the sidecar's to.spool_after
  log_level: warn
  storage.path: buffer
  scheduler.base: 1
  scheduler.cap: 10

parsers:
  - {name: json, format: json}

pipeline:
  inputs:
    - name: tail
      path: team-*.log
      tag: logs.<team>              # the sidecar takes the tenant from the tag
      tag_regex: team-(?<team>\w+)\.log$
      parser: json
      read_from_head: true
      refresh_interval: 1
      db: tail.db
      storage.type: filesystem
    - name: forward
      listen: 127.0.0.1
      port: 24224
      tag_prefix: deduplicated.     # what comes back must not match the output to the sidecar
      storage.type: filesystem
  outputs:
    - name: forward
      match: logs.*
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
