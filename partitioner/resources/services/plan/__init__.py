"""Pure planning of the host's services."""
