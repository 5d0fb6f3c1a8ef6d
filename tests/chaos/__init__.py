"""Real processes and sockets, killed again and again. `python -m tests.chaos --help` says how to run it."""
