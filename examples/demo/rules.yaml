tenants:
  shop:
    rules:
      # Lines that differ only by an address or a number are one line. Audit lines are never touched.
      - type: deduplicate
        fields: [container, log]
        normalize: [ips, numbers]
        window: 60s
        summary: true
        unless: {field: level, equals: audit}
  search:
    rules:
      # One record a minute for each route and status, in place of one for each request.
      - type: aggregate
        fields: [route, status]
        keep: [route, status]
        count_field: requests
        window: 60s
