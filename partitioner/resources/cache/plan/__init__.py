"""Pure planning of cache and memory bandwidth allocation."""
