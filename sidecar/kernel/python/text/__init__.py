"""Searches and masks text, and encodes values for comparison."""
