"""The kinds of setting that enforce and audit virtual networks and shared memory."""
