"""Listeners, senders and the server that runs them."""
