rules:
  # Its queue delivers some events twice.
  - type: deduplicate
    fields: [event_id]
    window: 1h
    dry_run: true
