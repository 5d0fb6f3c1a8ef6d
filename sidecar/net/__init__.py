"""The network: listeners, senders, and what they share."""
