# A feed is polled, so its items come again and again. Each gets a keyed SHA-256 of its message, equal to the one that
# Logstash writes, for Elasticsearch to use as the document id: a repeat then overwrites its first copy.
# In Fluent Bit's `es` output, set `id_key: fingerprint` and `write_operation: index`. In Vector's `elasticsearch` sink,
# set `id_key: fingerprint`.
#
#   FEED_KEY=example sidecar run -c rules.yaml input.jsonl
#   FEED_KEY=example sidecar test -c rules.yaml
tenants:
  default:
    rules:
      - type: fingerprint
        fields: [message]
        method: sha256
        key: ${FEED_KEY}
        concatenate: true
        when: {field: message, exists: true} # or all items with no message would share one id
      - type: copy
        from: updated
        to: published
        when: {field: published, exists: false}
      - type: remove
        fields: [updated, event, tags]
    tests:
      - name: an item with no date of publication takes that of its update
        input:
          - {record: {title: Untitled, updated: "2026-03-01", tags: [rss]}}
        output:
          - {title: Untitled, published: "2026-03-01"}
