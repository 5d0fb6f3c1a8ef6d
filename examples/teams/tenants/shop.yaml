rules:
  # The first line of each pattern passes, and summaries count the rest.
  - type: condense
    dry_run: true
tests:
  - name: a failure is never counted as a repeat of a success
    input:
      - record: {log: payment 1 succeeded}
      - record: {log: payment 2 failed}
    output:
      - {log: payment 1 succeeded}
      - {log: payment 2 failed}
