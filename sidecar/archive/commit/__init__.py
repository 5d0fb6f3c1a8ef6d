"""Locks a folder, and replaces its files with the staged ones in steps that survive a crash."""
