"""Coverage-guided fuzzing of every parser that we wrote. `python -m tests.fuzz --help` says how to run it."""
