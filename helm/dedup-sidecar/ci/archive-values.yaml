# The archive job alone.
mode: none
archive:
  enabled: true
  existingClaim: archive
  shards: 2
  args: [--glob, "**/*.jsonl", --time-field, time]
