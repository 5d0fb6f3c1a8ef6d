"""Real processes and real sockets for tests, benchmarks and the chaos run."""
