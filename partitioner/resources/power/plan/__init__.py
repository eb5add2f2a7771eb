"""Pure planning of CPU frequencies and idle states."""
