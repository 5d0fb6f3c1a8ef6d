# Vector as the next hop: its own protocol -> out.jsonl.
data_dir: .

sources:
  sidecar:
    type: vector
    address: 127.0.0.1:6000

sinks:
  out:
    type: file
    inputs: [sidecar]
    path: out.jsonl
    encoding: {codec: json}
    acknowledgements:
      enabled: true                 # by default the source answers as soon as events are queued in memory
