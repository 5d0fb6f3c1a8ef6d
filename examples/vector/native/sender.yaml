# Vector: app.log -> the sidecar, over Vector's own protocol.
data_dir: .                         # where it remembers its place in the file

sources:
  app:
    type: file
    include: [app.log]

sinks:
  sidecar:
    type: vector
    inputs: [app]
    routing:
      endpoints: ["http://127.0.0.1:6001"]
    acknowledgements:
      enabled: true                 # the place in the file moves only once the sidecar has answered
    batch:
      max_bytes: 4000000            # by default there is no limit, and a batch past limits.chunk_size is dropped
