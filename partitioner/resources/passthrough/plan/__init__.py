"""Pure planning of passed-through devices."""
