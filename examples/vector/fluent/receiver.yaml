# Vector as the next hop: Forward -> out.jsonl.
data_dir: .

sources:
  sidecar:
    type: fluent
    address: 127.0.0.1:24224

sinks:
  out:
    type: file
    inputs: [sidecar]
    path: out.jsonl
    encoding: {codec: json}
    acknowledgements:
      enabled: true                 # by default the source answers as soon as events are queued in memory
