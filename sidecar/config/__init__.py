"""Typed options, and how they are read."""
