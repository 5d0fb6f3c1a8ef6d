"""Sockets, TLS, and the gRPC and HTTP servers that the listeners share."""
