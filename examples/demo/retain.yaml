# Condenses every tenant's logs, and keeps what it drops. docs/guides/recall.md uses it.
listen:
  forward: {address: "127.0.0.1:24225", to: stdout}

retain: {dir: retained, max_age: 7d, max_size: 20GiB}

tenants:
  default:
    rules:
      - {type: condense}
