"""Two replicas with no sockets and a fake clock, and all that can go wrong around them, decided by one seed."""
