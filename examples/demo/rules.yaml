tenants:
  shop:
    exempt: {field: level, equals: audit} # no rule drops these
    rules:
      # Errors, outliers and the first line of each pattern pass, and summaries count the rest.
      - type: condense
  search:
    rules:
      # One record a minute for each route and status, in place of one for each request.
      - type: aggregate
        fields: [route, status]
        keep: [route, status]
        count_field: requests
        window: 60s
        when: {field: route, exists: true} # or all records with no route would become one count
