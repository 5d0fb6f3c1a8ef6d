"""The records that `retain` keeps. docs/reference/retained.md describes the format, which later releases must read."""
