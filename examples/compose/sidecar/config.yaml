listen:
  admin: {address: "0.0.0.0:9464"}
  forward: {address: "0.0.0.0:24225", to: stdout}
state: {dir: /var/lib/sidecar/state}
tenant_from: team
tenants:
  shop:
    rules:
      - {type: condense}
  search:
    rules:
      - type: aggregate
        fields: [route, status]
        keep: [team, route, status]
        count_field: count
        window: 10s
