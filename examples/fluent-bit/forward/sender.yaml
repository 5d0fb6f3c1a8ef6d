# Fluent Bit: app.log -> the sidecar, over Forward.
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
    - name: forward
      match: "*"
      host: 127.0.0.1
      port: 24225
      require_ack_response: true    # by default a chunk counts as sent once it is written to the socket
      retry_limit: no_limits        # by default a chunk is dropped after its second attempt
      net.io_timeout: 60s           # by default the wait for an acknowledgement never ends
