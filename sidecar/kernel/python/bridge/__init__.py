"""Converts between protocols by way of flat records. docs/reference/protocols.md has the mapping.

A flat record has all its fields in its body, and has a time and a tag. Each protocol has a `flatten_` function that
makes flat records, and a `write_` function that takes them. Each raises LimitError once it has made more than
`max_bytes`, because the fields that many records share are copied into each.

These values change on the way:

- A record with no time gets the time when it was queued.
- A time before 1970 in Forward or OTLP, or after 2106 in Forward, becomes the nearest time that the protocol has.
  Vector's `timestamp` then stays as a field too.
- A timestamp inside a record becomes RFC 3339 text in Forward and OTLP, for the years 1 to 9999.
- In Vector and OTLP, NaN and an integer past 64 signed bits become text. Any other msgpack extension, and what nests
  more than 28 levels deep, become bytes that hold their msgpack.
- In OTLP, text or bytes become a string if they are valid UTF-8, and bytes otherwise.
- A field's name that is not UTF-8 gets U+FFFD for each invalid byte.

On the way to OTLP, `event_name` stays an ordinary field, because older receivers drop the name. So do a numeric level,
a syslog priority and a field inside a map, although they are read. If a name is both in `attributes` and beside it,
`attributes` stays one nested attribute.
"""
