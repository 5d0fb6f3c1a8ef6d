"""Converts between protocols by way of flat records. docs/reference/bridging.md has the mapping.

A flat record has all its fields in its body, and has a time and a tag. Each protocol has a `flatten_` function that
makes flat records, and a `write_` function that takes them. Each raises LimitError once it has made more than
`max_bytes`, because the fields that many records share are copied into each.
"""
