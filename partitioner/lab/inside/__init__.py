"""Programs that run inside the lab host."""
