"""The host's services."""
