rules:
  # One record every five minutes for each route and status, in place of one for each request.
  - type: aggregate
    fields: [route, status]
    keep: [route, status]
    count_field: requests
    window: 5m
    when: {field: route, exists: true} # or all records with no route would become one count
    dry_run: true
