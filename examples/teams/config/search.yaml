tenants:
  search:
    rules:
      # One record every five minutes for each route and status, in place of one for each request.
      - type: aggregate
        fields: [route, status]
        keep: [route, status]
        count_field: requests
        window: 5m
        dry_run: true
