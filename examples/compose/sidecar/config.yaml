listen:
  admin: {address: "0.0.0.0:9464"}
  forward: {address: "0.0.0.0:24225", to: stdout}
state: {dir: /var/lib/sidecar/state}
tenant_from: team
tenants:
  shop:
    rules:
      - {type: deduplicate, fields: [log], window: 30s, summary: true}
  search:
    rules:
      - {type: aggregate, fields: [log], keep: [team, log], count_field: count, window: 10s}
