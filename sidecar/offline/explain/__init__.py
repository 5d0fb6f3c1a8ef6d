"""`sidecar explain`: says what the rules do with a few records, and why."""
