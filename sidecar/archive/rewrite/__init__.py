"""Writes the new files of a folder into a staging folder, and checks them against the originals."""
