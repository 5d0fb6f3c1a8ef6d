"""The types of option values that both the rules and the configuration need."""
