"""The kinds of setting that enforce and audit passed-through devices."""
