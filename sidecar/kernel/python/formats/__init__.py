"""Turns bytes into chunks, and chunks into bytes."""
