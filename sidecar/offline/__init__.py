"""The engine over files, with no server: `run`, `test` and `suggest`."""
