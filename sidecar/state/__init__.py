"""What outlives a process: the state folder, and the keys that replicas share."""
