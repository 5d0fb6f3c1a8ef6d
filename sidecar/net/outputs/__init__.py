"""The senders that deliver records to a next hop, one file for each protocol."""
