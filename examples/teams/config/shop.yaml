tenants:
  shop:
    rules:
      # The first line of each pattern passes, and summaries count the rest.
      - type: condense
        dry_run: true
