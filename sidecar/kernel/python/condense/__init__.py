"""The loops of `condense`: `tokens` reads a record, `patterns` learns, `windows` counts, and `condenser` decides."""
