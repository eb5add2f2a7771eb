"""Virtual networks and shared memory."""
