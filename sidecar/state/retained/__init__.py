"""The records that `retain` keeps. docs/contributing/formats.md has the format, which later releases must read."""
