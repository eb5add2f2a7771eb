"""Pure planning of the host's kernel."""
