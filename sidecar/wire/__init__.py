"""Codecs: bytes to chunks and back. Nothing here touches a socket or reads a clock."""
