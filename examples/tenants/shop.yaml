# The shop team's file, for tenants_dir. docs/guides/teams.md uses it.
exempt: {field: order_id, exists: true}
rules:
  - type: condense
tests:
  - name: every line about an order arrives
    input:
      - record: {log: refund issued, order_id: 1}
      - record: {log: refund issued, order_id: 1}
    output:
      - {log: refund issued, order_id: 1}
      - {log: refund issued, order_id: 1}
