"""The listeners that receive records, one file for each protocol."""
