"""The host's kernel."""
