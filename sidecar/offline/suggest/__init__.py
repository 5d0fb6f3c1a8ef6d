"""`sidecar suggest`: read a sample, measure a few rules on it, and print those that save something."""
