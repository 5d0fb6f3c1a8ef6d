# A pod in a crash loop repeats itself with new times, ids and ports. Each line passes once a minute, and a summary
# says how many copies were dropped. Audit records all pass.
#
#   sidecar run -c rules.yaml --time-field time input.jsonl
#   sidecar test -c rules.yaml
tenants:
  default:
    rules:
      - type: deduplicate
        name: repeats
        fields: [container, log]
        normalize:
          - timestamps
          - uuids
          - ips
          - numbers
          - keep: 'exit code \d+'
        window: 60s
        summary: true
        unless: {field: stream, equals: audit}
    tests:
      - name: repeats are dropped and counted
        input:
          - {t: 0, record: {container: api, log: "dial 10.0.0.7:5432 refused"}}
          - {t: 5, record: {container: api, log: "dial 10.0.0.8:5432 refused"}}
          - {t: 9, record: {container: api, log: "dial 10.0.0.9:5432 refused"}}
        output:
          - {container: api, log: "dial 10.0.0.7:5432 refused"}
          - container: api
            log: "dial 10.0.0.8:5432 refused"
            dedup: {count: 2, first: "1970-01-01T00:00:05.000Z", last: "1970-01-01T00:00:09.000Z"}
      - name: another exit code is news
        input:
          - {record: {container: api, log: "exit code 1"}}
          - {record: {container: api, log: "exit code 137"}}
        output:
          - {container: api, log: "exit code 1"}
          - {container: api, log: "exit code 137"}
      - name: audit records are exempt
        input:
          - {record: {container: api, stream: audit, log: "key read"}}
          - {record: {container: api, stream: audit, log: "key read"}}
        output:
          - {container: api, stream: audit, log: "key read"}
          - {container: api, stream: audit, log: "key read"}
