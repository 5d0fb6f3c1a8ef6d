"""The kinds of file that an archive may hold: how to read and write each, and which of its rows are duplicates."""
