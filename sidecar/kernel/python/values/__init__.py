"""Reads and edits single msgpack values."""
