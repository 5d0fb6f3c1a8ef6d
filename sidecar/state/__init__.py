"""What outlives the process: the state folder, and the keys that replicas share."""
