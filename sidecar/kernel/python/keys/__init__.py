"""Digests of records, and the table of those that have been seen."""
