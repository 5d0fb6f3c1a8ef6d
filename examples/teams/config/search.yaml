tenants:
  search:
    rules:
      # One record every ten seconds for each route and status, in place of one for each request.
      - type: aggregate
        fields: [route, status]
        keep: [route, status]
        count_field: requests
        window: 10s
        dry_run: true
