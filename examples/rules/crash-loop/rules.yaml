# A pod in a crash loop repeats itself with new ids and addresses. The first line of each pattern passes, and a summary
# says how many were dropped. Failing exit codes and audit records all pass.
#
#   sidecar run -c rules.yaml --time-field time input.jsonl
#   sidecar test -c rules.yaml
tenants:
  default:
    exempt: {field: stream, equals: audit}
    rules:
      - type: condense
    tests:
      - name: repeats are dropped and counted
        input:
          - {t: 0, record: {container: api, log: "dial 10.0.0.1:5432: connection refused"}}
          - {t: 2, record: {container: api, log: "dial 10.0.0.2:5432: connection refused"}}
          - {t: 4, record: {container: api, log: "dial 10.0.0.3:5432: connection refused"}}
          - {t: 6, record: {container: api, log: "dial 10.0.0.2:5432: connection refused"}}
          - {t: 8, record: {container: api, log: "dial 10.0.0.3:5432: connection refused"}}
          - {t: 9, record: {container: api, log: "dial 10.0.0.2:5432: connection refused"}}
        output:
          - {container: api, log: "dial 10.0.0.1:5432: connection refused"}
          - container: api
            log: "dial 10.0.0.2:5432: connection refused"
            dedup:
              count: 5
              first: "1970-01-01T00:00:02.000Z"
              last: "1970-01-01T00:00:09.000Z"
              id: 79dfb0d86ace
              values: []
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
