"""CPU frequencies and idle states."""
