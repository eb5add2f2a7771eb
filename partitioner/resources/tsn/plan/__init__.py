"""Pure planning of TSN ports."""
