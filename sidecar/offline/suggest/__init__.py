"""`sidecar suggest`: read a sample, profile its fields, draw up candidates, measure them and print the advice."""
