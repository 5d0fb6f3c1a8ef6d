"""The running server: wiring, timers, reloads, the admin routes, metrics and status."""
