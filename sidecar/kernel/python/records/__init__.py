"""Chunks of records, and what rules do with a whole chunk."""
